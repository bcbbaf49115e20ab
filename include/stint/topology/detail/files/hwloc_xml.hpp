#pragma once

#include <fmt/core.h>

#include <algorithm>
#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <stint/topology/detail/files/fragment.hpp>
#include <stint/topology/detail/files/xml.hpp>

// Reads `lstopo --of xml`, versions 1 to 3. libhwloc would refuse any version newer than itself.
namespace stint::detail::files::hwloc_xml {

inline std::string_view info(pugi::xml_node object, const std::string& name) {
  return object.find_child_by_attribute("info", "name", name.c_str()).attribute("value").value();
}

/// Parses a `pci_type` such as `0302 [10de:2330] [10de:16c0] a1`.
inline pci_identity identity_of(const xml_file& xml, pugi::xml_node device) {
  auto type = text_at(device, "pci_type");
  const auto next = [&](char end) {
    return xml.number<unsigned>(device, "a part of pci_type", take_until(type, end), 16)
        .value_or(0);
  };
  return {next('['), next(':'), next(']')};
}

inline int version_of(const xml_file& xml) {
  std::string_view version = xml.root().attribute("version").as_string("1");
  return xml.number<int>(xml.root(), "version", take_until(version, '.')).value_or(1);
}

/// The operating system's devices for one PCI function, such as `cuda0`, `mlx5_0` and `eth0`.
struct os_devices {
  std::vector<pugi::xml_node> compute, verbs, interfaces;

  os_devices(const xml_file& xml, pugi::xml_node device) {
    for (const auto each : device.children("object")) {
      const auto type = xml.attribute<unsigned>(each, "osdev_type").value_or(0);
      // Version 3 turned the type into a mask.
      const auto is = [&](unsigned old, unsigned bit) {
        return version_of(xml) < 3 ? type == old : (type & bit) != 0;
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
      const auto name = text_at(each, "name");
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

inline void increment(std::optional<int>& count) { count = count.value_or(0) + 1; }

inline void add_processors(xml_file& xml, pugi::xml_node object, topology::host& host) {
  const auto type = text_at(object, "type");
  if (type == "Package" || type == "Socket") increment(host.packages);
  if (type == "Core") increment(host.cores);
  if (type == "PU") increment(host.hardware_threads);
  if (type == "NUMANode") {
    const int id = xml.attribute<std::uint16_t>(object, "os_index").value_or(0);
    xml.declare(object, fmt::format("NUMA node {}", id));
    host.numa_nodes.push_back(
        {id, xml.bits(object, "cpuset"), xml.attribute<std::uint64_t>(object, "local_memory")});
    if (text_at(object, "subtype") == "GPUMemory") host.numa_nodes.back().cpus.clear();
  }
  for (const auto child : object.children("object")) add_processors(xml, child, host);
}

/// A device under the whole machine, or under a package of several nodes, has none.
inline std::optional<int> only_node_with_cpus(const topology::host& host,
                                              const std::vector<int>& ids) {
  std::optional<int> found;
  for (const auto& node : host.numa_nodes) {
    if (node.cpus.empty() || !std::ranges::binary_search(ids, node.id)) continue;
    if (found) return std::nullopt;
    found = node.id;
  }
  return found;
}

/// The index of each GPU, by the numbers that the matrices have for its devices.
using gpu_numbers = std::map<std::string_view, std::size_t>;

inline void add_devices(xml_file& xml, pugi::xml_node object, topology::pci_place place,
                        topology::host& host, gpu_numbers& gpus) {
  const auto type = text_at(object, "type");
  if (!object.attribute("nodeset").empty()) {
    place.numa_node = only_node_with_cpus(host, xml.bits(object, "nodeset"));
  }
  if (type == "Bridge" && !object.attribute("pci_busid").empty()) {
    place.bridges.push_back(xml.address(object, "pci_busid"));
  }
  if (type != "PCIDev") {
    for (const auto child : object.children("object")) add_devices(xml, child, place, host, gpus);
    return;
  }
  place.address = xml.address(object, "pci_busid");
  xml.declare(object, place.address);
  const auto identity = identity_of(xml, object);
  const os_devices seen{xml, object};
  if (text_at(object, "subtype") == "NVSwitch" || identity.is_nvswitch()) {
    increment(host.nvswitches);
  } else if (identity.is_gpu() || seen.has_gpu_driver()) {
    for (const auto each : seen.compute) gpus[text_at(each, "gp_index")] = host.gpus.size();
    host.gpus.emplace_back(gpu_of(xml, object, seen)).pci = place;
  } else if (identity.is_nic() || !seen.verbs.empty()) {
    for (auto& port : ports_of(xml, seen, identity)) {
      xml.declare(object, fmt::format("port {} of {} {}", port.port, port.name, place.address));
      host.nics.emplace_back(std::move(port)).pci = place;
    }
  }
}

/// A square matrix of distances or bandwidths between objects.
struct matrix {
  std::vector<std::string_view> objects;
  std::vector<int> values;

  matrix(const xml_file& xml, pugi::xml_node element) : objects{words_in(element, "indexes")} {
    for (const auto word : words_in(element, "u64values")) {
      values.push_back(*xml.number<int>(element, "a distance", word));
    }
    if (values.size() == objects.size() * objects.size()) return;
    xml.fail(element,
             fmt::format("a matrix over {} objects has {} values", objects.size(), values.size()));
  }

  int at(std::size_t row, std::size_t column) const {
    return values[row * objects.size() + column];
  }

  static std::vector<std::string_view> words_in(pugi::xml_node element, const char* name) {
    std::vector<std::string_view> words;
    for (const auto each : element.children(name)) {
      for (auto rest = trimmed(each.child_value()); !rest.empty();)
        words.push_back(take_word(rest));
    }
    return words;
  }
};

inline void add_distances(const matrix& all, topology::host& host) {
  indices rows;
  for (const auto& node : host.numa_nodes) {
    const auto row = std::ranges::find(all.objects, std::to_string(node.id));
    if (row == all.objects.end()) return;
    rows.push_back(static_cast<std::size_t>(row - all.objects.begin()));
  }
  for (std::size_t i = 0; i < rows.size(); ++i) {
    auto& distances = host.numa_nodes[i].distances = {};
    for (const auto column : rows) distances.push_back(all.at(rows[i], column));
  }
}

/// The objects read `802` or `OSDev:802`, and the values are in MB/s.
inline void add_bandwidths(const matrix& all, const gpu_numbers& gpus, topology::host& host) {
  for (std::size_t row = 0; row < all.objects.size(); ++row) {
    const auto gpu = gpus.find(all.objects[row].substr(all.objects[row].find(':') + 1));
    if (gpu == gpus.end()) continue;
    double total = -double(all.at(row, row));
    for (std::size_t column = 0; column < all.objects.size(); ++column)
      total += all.at(row, column);
    host.gpus[gpu->second].nvlink_gbyte_per_s = total / 1000;
  }
}

inline fragment read(xml_file& xml) {
  const auto root = xml.root();
  if (version_of(xml) > 3) xml.fail(root, "hwloc's XML is read up to version 3; export that one");
  const auto machine = root.child("object");
  if (!machine) xml.fail(root, "<topology> has no <object>, as hwloc's has");
  topology::host host{std::string{info(machine, "HostName")}};
  if (host.name.empty()) host.name = info(root, "HostName");
  if (host.name.starts_with("localhost")) host.name = "";

  add_processors(xml, machine, host);
  // hwloc gives a node of memory alone the CPUs of its neighbour, which has the lower number.
  sort_devices(host);
  for (std::set<int> taken; auto& node : host.numa_nodes) {
    std::erase_if(node.cpus, [&](int cpu) { return !taken.insert(cpu).second; });
  }

  gpu_numbers gpus;
  add_devices(xml, machine, {}, host, gpus);
  for (const auto each : root) {
    if (!std::string_view{each.name()}.starts_with("distances2")) continue;
    const std::string_view name = each.attribute("name").as_string("NUMALatency");
    if (name == "NUMALatency" && text_at(each, "type") == "NUMANode")
      add_distances({xml, each}, host);
    if (name == "NVLinkBandwidth") add_bandwidths({xml, each}, gpus, host);
  }
  return fragment_of_host(xml.name(), origin::hwloc, std::move(host));
}

}  // namespace stint::detail::files::hwloc_xml
