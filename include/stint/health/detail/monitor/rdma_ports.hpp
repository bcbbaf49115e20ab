#pragma once

#include <fmt/core.h>
#include <poll.h>

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include <stint/core/detail/system.hpp>
#include <stint/health/finding.hpp>
#include <stint/topology/detail/discovery/verbs_library.hpp>
#include <stint/topology/detail/discovery/verbs_probe.hpp>

// Reads RDMA ports from sysfs and their adapters' events, for the port checks and the monitor.
namespace stint::detail {

inline std::vector<std::string> sorted_names_in(const std::string& folder) {
  auto names = names_in(folder);
  std::ranges::sort(names);
  return names;
}

/// A port as sysfs shows it, which needs no right to open the device.
struct rdma_port {
  std::string device;
  int number;
  std::string folder;
  std::string state;  ///< Such as `ACTIVE`.
  std::string link_layer;
  double gbit_per_s;
  std::string model{};  ///< Of its adapter, such as `MT4129`.

  std::string name() const { return number == 1 ? device : fmt::format("{}:{}", device, number); }
  bool is_active() const { return state == "ACTIVE"; }
  /// Its link is up, and the subnet manager has yet to set it up.
  bool awaits_manager() const { return state == "INIT" || state == "ARMED"; }

  /// The counters that point at a cable, a port or a switch, rather than at congestion.
  std::map<std::string, std::uint64_t> error_counters() const {
    std::map<std::string, std::uint64_t> counters;
    for (const std::string each :
         {"link_downed", "link_error_recovery", "symbol_error", "port_rcv_errors",
          "port_rcv_remote_physical_errors", "local_link_integrity_errors",
          "excessive_buffer_overrun_errors"}) {
      counters[each] = number_in("counters/" + each);
    }
    return counters;
  }

  /// The valid entries of its table. The highest bit marks full membership.
  std::vector<std::uint64_t> partition_keys() const {
    std::vector<std::uint64_t> keys;
    for (const auto& entry : sorted_names_in(folder + "/pkeys")) {
      if (const auto key = number_in("pkeys/" + entry); (key & 0x7fffU) != 0) keys.push_back(key);
    }
    return keys;
  }

 private:
  std::uint64_t number_in(const std::string& file) const {
    return std::strtoull(first_line_of(folder + "/" + file).c_str(), nullptr, 0);
  }
};

inline std::vector<rdma_port> read_ports(const std::string& sysfs) {
  std::vector<rdma_port> ports;
  for (const auto& device : sorted_names_in(sysfs)) {
    const auto above = fmt::format("{}/{}", sysfs, device);
    for (const auto& port : sorted_names_in(above + "/ports")) {
      const auto folder = fmt::format("{}/ports/{}", above, port);
      const auto state = first_line_of(folder + "/state");  // As in "4: ACTIVE".
      const int number = leading_integer<int>(port);
      ports.push_back({device, number, folder, state.substr(state.find(' ') + 1),
                       first_line_of(folder + "/link_layer"),
                       rate_of_port(above, number).value_or(0),
                       first_line_of(above + "/hca_type")});
    }
  }
  return ports;
}

/// The ports of the compute fabric, which should have `expected` of them, as against those for
/// storage and the front end. It goes by the ports that are there, and not by those that are up, so
/// that the others cannot stand in for a fabric that is down.
inline std::vector<rdma_port> fabric_ports(std::vector<rdma_port> ports, double expected,
                                           bool is_roce) {
  const auto is_infiniband = [](const rdma_port& each) { return each.link_layer == "InfiniBand"; };
  const auto on_infiniband = std::ranges::count_if(ports, is_infiniband);
  const bool takes_infiniband =
      !is_roce && (2 * double(on_infiniband) > expected || on_infiniband == std::ssize(ports));
  std::erase_if(ports, [&](const auto& each) { return is_infiniband(each) != takes_infiniband; });

  // Of the models that have enough ports by themselves, a BlueField is the least likely.
  std::optional<std::tuple<bool, std::ptrdiff_t, std::string>> best;
  for (const auto& each : ports) {
    const auto count = std::ranges::count(ports, each.model, &rdma_port::model);
    if (expected == 0 || double(count) < expected) continue;
    best = std::max(best, decltype(best){{!each.model.starts_with("MT416"), count, each.model}});
  }
  std::erase_if(ports, [&](const auto& each) { return best && each.model != std::get<2>(*best); });
  return ports;
}

/// Follows the state and the error counters of ports that were active when it began.
class port_watch {
 public:
  /// Watches the ports of those devices, or of all if none is named.
  port_watch(std::string sysfs, const std::vector<std::string>& devices)
      : sysfs_{std::move(sysfs)} {
    for (const auto& port : read_ports(sysfs_)) {
      if (!port.is_active()) continue;
      if (!devices.empty() && std::ranges::count(devices, port.device) == 0) continue;
      watched_[port.name()] = {port.error_counters()};
    }
  }

  std::vector<finding> poll() {
    std::vector<finding> found;
    if (watched_.empty()) return found;
    const auto ports = read_ports(sysfs_);
    for (auto& [name, known] : watched_) {
      const auto port = std::ranges::find(ports, name, &rdma_port::name);
      const bool is_down = port == ports.end() || !port->is_active();
      known.polls_down = is_down ? known.polls_down + 1 : 0;
      // A flap is over within one poll, and the link's own retries may carry traffic across it.
      if (known.polls_down == 2) {
        const auto state = port == ports.end() ? "gone" : port->state;
        found.push_back({"rdma_port", fmt::format("{} is {}", name, state), remedy::evict});
      }
      if (port != ports.end()) compare(name, port->error_counters(), known, found);
    }
    return found;
  }

 private:
  static constexpr std::uint64_t most_flaps = 2;

  struct history {
    std::map<std::string, std::uint64_t> counters;
    std::uint64_t flaps = 0;
    int polls_down = 0;
  };

  static void compare(const std::string& name, const std::map<std::string, std::uint64_t>& now,
                      history& known, std::vector<finding>& into) {
    for (const auto& [counter, value] : now) {
      const auto before = std::exchange(known.counters[counter], value);
      if (value <= before) continue;
      const bool is_flap = counter == "link_downed";
      if (is_flap) known.flaps += value - before;
      into.push_back({is_flap ? "rdma_flap" : "rdma_errors",
                      fmt::format("{} of {} rose from {} to {}", counter, name, before, value),
                      is_flap && known.flaps > most_flaps ? remedy::evict : remedy::ignore});
    }
  }

  std::string sysfs_;
  std::map<std::string, history> watched_;
};

/// Reports an RDMA adapter's asynchronous events to the monitor. They also show faults that are
/// over before the next poll of the port.
class rdma_events {
 public:
  explicit rdma_events(const std::string& device) : context_{verbs_.open_named(device)} {}

  std::vector<finding> poll() const {
    std::vector<finding> found;
    if (!context_ || next_ == nullptr || acknowledge_ == nullptr) return found;
    pollfd pending{context_->async_fd, POLLIN, 0};
    for (ibv_async_event raised{};
         ::poll(&pending, 1, 0) > 0 && next_(context_.get(), &raised) == 0;) {
      acknowledge_(&raised);
      const auto report = [&](const char* what, remedy advice) {
        found.push_back({"rdma_event", fmt::format("{} {}", context_->device->name, what), advice});
      };
      if (raised.event_type == IBV_EVENT_DEVICE_FATAL) report("has failed", remedy::evict);
      if (raised.event_type == IBV_EVENT_PORT_ERR)
        report("lost the link of a port", remedy::ignore);
      if (raised.event_type == IBV_EVENT_PKEY_CHANGE)
        report("got other partition keys", remedy::ignore);
    }
    return found;
  }

 private:
  verbs_library verbs_;
  decltype(&ibv_get_async_event) next_ = verbs_.file.find("ibv_get_async_event");
  decltype(&ibv_ack_async_event) acknowledge_ = verbs_.file.find("ibv_ack_async_event");
  std::shared_ptr<ibv_context> context_;
};

}  // namespace stint::detail
