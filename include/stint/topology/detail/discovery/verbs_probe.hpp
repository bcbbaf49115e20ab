#pragma once

#include <endian.h>
#include <fmt/core.h>

#include <algorithm>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <optional>
#include <string>

#include <stint/core/detail/posix.hpp>
#include <stint/topology/detail/discovery/verbs_library.hpp>
#include <stint/topology/detail/pci_identity.hpp>

namespace stint::detail {

/// A port's Gb/s, from the kernel's `800 Gb/sec (4X XDR)`. The speed field of verbs ends at NDR.
inline std::optional<double> rate_of_port(const std::string& device_folder, int port) {
  std::ifstream file{fmt::format("{}/ports/{}/rate", device_folder, port)};
  file.imbue(std::locale::classic());
  double gbit_per_s = 0;
  return file >> gbit_per_s && gbit_per_s > 0 ? std::optional{gbit_per_s} : std::nullopt;
}

/// The innermost PCI function on the device's path, which a sub-function hangs below.
inline std::string pci_address_above(const std::string& device_folder) {
  std::error_code ignored;
  std::string address;
  for (const auto& part : std::filesystem::canonical(device_folder, ignored)) {
    address = pci_address_in(part.native()).value_or(address);
  }
  return address;
}

/// Fills in what libibverbs says of a port, and returns the status of its query.
inline int describe_port(const verbs_library& verbs, ibv_context& context, bool is_efa,
                         topology::nic& nic) {
  using enum topology::link_layer;
  const auto number = static_cast<std::uint8_t>(nic.port);
  ibv_port_attr port;
  std::memset(&port, 0, sizeof port);
  if (const int status = verbs.query_port(&context, number, &port); status != 0) return status;
  if (is_efa) {
    nic.layer = efa;
  } else if (context.device->transport_type == IBV_TRANSPORT_IB) {
    nic.layer = port.link_layer == IBV_LINK_LAYER_ETHERNET ? roce : infiniband;
  } else if (port.link_layer == IBV_LINK_LAYER_ETHERNET) {
    nic.layer = ethernet;  // iWARP
  }
  nic.is_active = port.state == IBV_PORT_ACTIVE;
  // A port that is down reports a default.
  if (*nic.is_active) nic.gbit_per_s = rate_of_port(context.device->ibdev_path, nic.port);
  ibv_gid gid{};
  if (verbs.query_gid(&context, number, 0, &gid) == 0 && gid.global.interface_id != 0) {
    nic.guid = fmt::format("{:016x}", be64toh(gid.global.interface_id));
  }
  return 0;
}

/// An adapter's ports. `note` gets the cause of whatever cannot be asked.
std::vector<topology::nic> ports_of_adapter(const verbs_library& verbs, ibv_device& device,
                                            const auto& note) {
  const std::string name = device.name;
  const auto succeeds = [&](int status, const char* action, const std::string& what) {
    if (status != 0) note(fmt::format("cannot {} {}: {}", action, what, errno_text(status)));
    return status == 0;
  };
  auto* context = verbs.open(&device);
  if (!succeeds(context == nullptr ? std::max(errno, 1) : 0, "open", name)) return {};
  const scope_exit release{[&] { verbs.close(context); }};
  ibv_device_attr adapter{};
  if (!succeeds(verbs.query_device(context, &adapter), "query", name)) return {};
  std::vector<topology::nic> ports;
  for (int port = 1; port <= adapter.phys_port_cnt; ++port) {
    ports.push_back({{pci_address_above(device.ibdev_path)}, name, port});
    const bool is_efa = adapter.vendor_id == pci_identity::amazon;
    succeeds(describe_port(verbs, *context, is_efa, ports.back()), "query",
             fmt::format("{}:{}", name, port));
  }
  return ports;
}

/// Asks libibverbs for the RDMA ports that this process can open. They replace the entries that
/// hwloc made for their adapters.
inline void add_rdma_ports(topology::host& host) {
  const auto note = [&](const std::string& why) { host.unknowns.push_back("libibverbs: " + why); };
  const verbs_library verbs;
  if (!verbs.file) return note(verbs.file.problem());
  if (!verbs.is_complete()) return note("the library lacks functions of rdma-core");
  auto** devices = verbs.list(nullptr);
  if (devices == nullptr) {
    return note(errno == ENOSYS ? "the kernel has no RDMA support loaded" : errno_text());
  }
  const scope_exit release{[&] { verbs.free_list(devices); }};
  std::vector<topology::nic> ports;
  for (auto** each = devices; *each != nullptr; ++each) {
    for (auto& port : ports_of_adapter(verbs, **each, note)) ports.push_back(std::move(port));
  }
  for (auto& adapter : std::exchange(host.nics, {})) {
    bool has_ports = false;
    for (auto& port : ports) {
      if (port.pci.address != adapter.pci.address) continue;
      port.pci = adapter.pci;
      has_ports = true;
    }
    if (!has_ports) host.nics.push_back(std::move(adapter));
  }
  for (auto& port : ports) host.nics.push_back(std::move(port));
}

}  // namespace stint::detail
