#pragma once

#include <ifaddrs.h>
#include <net/if.h>

#include <algorithm>
#include <cstring>
#include <fstream>
#include <limits>
#include <memory>
#include <string>
#include <vector>

#include <stint/core/detail/system.hpp>
#include <stint/net/detail/socket.hpp>

// Chooses the address that a process listens on.
namespace stint::detail {

struct network_interface {
  std::string name;
  socket_address address;
  bool is_loopback;
};

/// One for each address of an interface that is up, those of IPv4 first.
inline std::vector<network_interface> network_interfaces() {
  ifaddrs* first = nullptr;
  if (::getifaddrs(&first) != 0) return {};
  const std::unique_ptr<ifaddrs, void (*)(ifaddrs*)> owner{first, ::freeifaddrs};
  std::vector<network_interface> found;
  for (const int family : {AF_INET, AF_INET6}) {
    for (const auto* each = first; each != nullptr; each = each->ifa_next) {
      if (each->ifa_addr == nullptr || each->ifa_addr->sa_family != family) continue;
      socket_address address;
      address.length = family == AF_INET ? sizeof(sockaddr_in) : sizeof(sockaddr_in6);
      std::memcpy(&address.storage, each->ifa_addr, address.length);
      const bool is_link_local = address.ip().starts_with("fe80:");
      if ((each->ifa_flags & IFF_UP) == 0 || is_link_local) continue;
      found.push_back({each->ifa_name, address, (each->ifa_flags & IFF_LOOPBACK) != 0});
    }
  }
  return found;
}

inline std::string interface_of_default_route() {
  std::ifstream routes{"/proc/net/route"};
  for (std::string name, destination; routes >> name >> destination;) {
    if (destination == "00000000") return name;
    routes.ignore(std::numeric_limits<std::streamsize>::max(), '\n');
  }
  return {};
}

inline std::string address_of_host_name() try {
  return socket_address::resolve(host_name(), 0).ip();
} catch (const config_error&) {
  return {};
}

/// An address at which other hosts are likely to reach this one. The host's name is no sure guide,
/// since Debian resolves it to 127.0.1.1.
inline socket_address reachable_address(std::vector<network_interface> choice) {
  std::erase_if(choice, [](const auto& each) { return each.is_loopback; });
  if (choice.empty()) {
    throw config_error{
        "the job spans hosts, but this one has no address except loopback; if they are all one "
        "machine, set STINT_ADDRESS=127.0.0.1"};
  }
  auto found = std::ranges::find(choice, address_of_host_name(),
                                 [](const auto& each) { return each.address.ip(); });
  if (found == choice.end())
    found = std::ranges::find(choice, interface_of_default_route(), &network_interface::name);
  if (found != choice.end()) return found->address;
  const auto other =
      std::ranges::find_if(choice, [&](auto& one) { return one.name != choice[0].name; });
  if (other == choice.end()) return choice[0].address;
  throw config_error{
      "the job spans hosts, and neither this host's name nor a default route tells "
      "whether to listen on " +
      choice[0].name + " or " + other->name +
      "; name an interface with --address or STINT_ADDRESS"};
}

/// `given` is an address, a host's name, an interface's name or `auto`.
inline socket_address listening_address(const std::string& given) {
  const auto is_interface = ::if_nametoindex(given.c_str()) != 0;
  if (given != "auto" && !is_interface) return socket_address::resolve(given, 0);
  const auto all = network_interfaces();
  if (!is_interface) return reachable_address(all);
  const auto found = std::ranges::find(all, given, &network_interface::name);
  if (found == all.end())
    throw config_error{"the interface " + given + " is down, or has no address"};
  return found->address;
}

}  // namespace stint::detail
