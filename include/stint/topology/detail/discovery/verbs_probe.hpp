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
    const auto& name = part.native();
    const auto size = name.size();
    if (size >= 12 && name[size - 8] == ':' && name[size - 5] == ':' && name[size - 2] == '.') {
      address = name;
    }
  }
  return address;
}

/// Asks libibverbs for the RDMA ports that this process can open. They replace the entries that
/// hwloc made for their adapters.
class verbs_probe {
 public:
  static void add_to(topology::host& host) {
    verbs_probe probe{host};
    const auto& verbs = probe.verbs_;
    if (!verbs.file) return probe.note(verbs.file.problem());
    if (!verbs.is_complete()) return probe.note("the library lacks functions of rdma-core");
    auto** devices = verbs.list(nullptr);
    if (devices == nullptr) {
      return probe.note(errno == ENOSYS ? "the kernel has no RDMA support loaded" : errno_text());
    }
    const scope_exit release{[&] { verbs.free_list(devices); }};
    for (auto** each = devices; *each != nullptr; ++each) probe.add_device(**each);
  }

 private:
  explicit verbs_probe(topology::host& host) : host_{&host} {}

  void note(const std::string& cause) const { host_->unknowns.push_back("libibverbs: " + cause); }

  void add_device(ibv_device& device) {
    const std::string name = device.name;
    auto* context = verbs_.open(&device);
    if (context == nullptr) {
      const auto cause = errno_text();
      return note(fmt::format("cannot open {}: {}", name, cause));
    }
    const scope_exit release{[&] { verbs_.close(context); }};
    ibv_device_attr adapter{};
    if (const int status = verbs_.query_device(context, &adapter); status != 0) {
      return note(fmt::format("cannot query {}: {}", name, errno_text(status)));
    }
    const auto place = take_place(pci_address_above(device.ibdev_path));
    for (int port = 1; port <= adapter.phys_port_cnt; ++port) {
      host_->nics.push_back({.pci = place, .name = name, .port = port});
      describe(*context, adapter, host_->nics.back());
    }
  }

  /// Removes the entry that stood for the adapter so far.
  topology::pci_place take_place(const std::string& address) {
    auto& nics = host_->nics;
    const auto known = std::ranges::find(nics, address, [](auto& nic) { return nic.pci.address; });
    if (address.empty() || known == nics.end()) return {.address = address};
    auto place = known->pci;
    if (known - nics.begin() < from_pci_) {
      nics.erase(known);
      --from_pci_;
    }
    return place;
  }

  void describe(ibv_context& context, const ibv_device_attr& adapter, topology::nic& nic) const {
    using enum topology::link_layer;
    const auto number = static_cast<std::uint8_t>(nic.port);
    ibv_port_attr port;
    std::memset(&port, 0, sizeof port);
    if (const int status = verbs_.query_port(&context, number, &port); status != 0) {
      return note(fmt::format("cannot query {}:{}: {}", nic.name, nic.port, errno_text(status)));
    }
    if (adapter.vendor_id == pci_identity::amazon) {
      nic.layer = efa;
    } else if (context.device->transport_type == IBV_TRANSPORT_IB) {
      nic.layer = port.link_layer == IBV_LINK_LAYER_ETHERNET ? roce : infiniband;
    } else if (port.link_layer == IBV_LINK_LAYER_ETHERNET) {
      nic.layer = ethernet;  // iWARP
    }
    nic.is_active = port.state == IBV_PORT_ACTIVE;
    // A port that is down reports a default.
    if (*nic.is_active) nic.gbit_per_s = rate_of_port(context.device->ibdev_path, nic.port);
    if (ibv_gid gid{};
        verbs_.query_gid(&context, number, 0, &gid) == 0 && gid.global.interface_id != 0) {
      nic.guid = fmt::format("{:016x}", be64toh(gid.global.interface_id));
    }
  }

  topology::host* host_;
  std::ptrdiff_t from_pci_ = std::ssize(host_->nics);  ///< These come first in the list.
  verbs_library verbs_;
};

}  // namespace stint::detail
