#pragma once

#include <fmt/core.h>

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include <stint/topology/detail/files/xml.hpp>

// The GPUs and NICs among the <object type="PCIDev"> of hwloc's XML.
namespace stint::detail::files::hwloc_xml {

inline std::string_view info(pugi::xml_node object, const std::string& name) {
  return object.find_child_by_attribute("info", "name", name.c_str()).attribute("value").value();
}

/// Parses a `pci_type` such as `0302 [10de:2330] [10de:16c0] a1`.
inline pci_identity identity_of(const xml_file& xml, pugi::xml_node device) {
  std::string_view type = device.attribute("pci_type").value();
  const auto next = [&](char end) {
    return xml.number<unsigned>(device, "a part of pci_type", take_until(type, end), 16)
        .value_or(0);
  };
  return {next('['), next(':'), next(']')};
}

/// The operating system's devices for one PCI function, such as `cuda0`, `mlx5_0` and `eth0`.
struct os_devices {
  std::vector<pugi::xml_node> compute, verbs, interfaces;

  os_devices(const xml_file& xml, pugi::xml_node device, int version) {
    for (const auto each : device.children("object")) {
      const auto type = xml.attribute<unsigned>(each, "osdev_type").value_or(0);
      // Version 3 turned the type into a mask.
      const auto is = [&](unsigned old, unsigned bit) {
        return version < 3 ? type == old : (type & bit) != 0;
      };
      if (is(3, 32)) {
        verbs.push_back(each);
      } else if (is(2, 16)) {
        interfaces.push_back(each);
      } else if (!info(each, "GPUModel").empty() || is(5, 8)) {
        compute.push_back(each);
      }
    }
  }

  bool has_gpu_driver() const {
    return std::ranges::any_of(compute, [](pugi::xml_node each) {
      const std::string_view name = each.attribute("name").value();
      return name.starts_with("cuda") || name.starts_with("nvml") || name.starts_with("rsmi");
    });
  }
};

inline topology::gpu gpu_of(const xml_file& xml, pugi::xml_node device, const os_devices& seen) {
  topology::gpu gpu;
  if (const auto name = info(device, "PCIDevice"); is_from_pci_ids(name)) gpu.model = name;
  for (const auto each : seen.compute) {
    gpu.aliases.emplace_back(each.attribute("name").value());
    if (const auto model = info(each, "GPUModel"); !model.empty()) gpu.model = model;
    if (const auto uuid = info(each, "NVIDIAUUID"); !uuid.empty()) gpu.uuid = uuid;
    for (const char* key : {"CUDAGlobalMemorySize", "OpenCLGlobalMemorySize"}) {
      auto size = info(each, key);
      if (size.ends_with("KiB")) size.remove_suffix(3);
      if (const auto kib = xml.number<std::uint64_t>(each, key, size))
        gpu.memory_bytes = *kib << 10U;
    }
  }
  sort_unique(gpu.aliases);
  return gpu;
}

inline topology::nic port_of(const xml_file& xml, pugi::xml_node verbs, int port,
                             pci_identity identity) {
  const auto fact = [&](const char* name) {
    return info(verbs, fmt::format("Port{}{}", port, name));
  };
  topology::nic nic{{}, verbs.attribute("name").value(), port, identity.layer(true)};
  constexpr int active = 4;
  if (const auto state = xml.number<int>(verbs, "a port's state", fact("State"))) {
    nic.is_active = state == active;
  }
  // Only InfiniBand has LIDs, and some of its adapters have Ethernet's class.
  const auto lid = xml.number<unsigned>(verbs, "a port's LID", fact("LID"), 16);
  if (lid > 0U) nic.layer = topology::link_layer::infiniband;
  if (const auto gid = normalised(fact("GID0")); gid.size() == 32) nic.guid = gid.substr(16);
  if (nic.guid.find_first_not_of('0') == npos) nic.guid = "";
  return nic;
}

inline std::vector<topology::nic> ports_of(const xml_file& xml, const os_devices& seen,
                                           pci_identity identity) {
  std::vector<topology::nic> ports;
  for (const auto verbs : seen.verbs) {
    constexpr int max_ports = 255;
    for (int port = 1; port <= max_ports; ++port) {
      if (port > 1 && info(verbs, fmt::format("Port{}State", port)).empty()) break;
      ports.push_back(port_of(xml, verbs, port, identity));
    }
  }
  if (ports.empty()) {
    const char* name = seen.interfaces.empty() ? "" : seen.interfaces[0].attribute("name").value();
    ports.push_back({.name = name, .layer = identity.layer(false)});
  }
  return ports;
}

}  // namespace stint::detail::files::hwloc_xml
