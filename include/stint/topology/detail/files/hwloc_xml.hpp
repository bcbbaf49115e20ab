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

/// Walks the tree of objects for the CPUs, NUMA nodes and devices, and then reads the matrices.
class reader {
 public:
  static fragment read(xml_file& xml) {
    reader walk{xml};
    const auto machine = xml.root().child("object");
    if (!machine) xml.fail(xml.root(), "<topology> has no <object>, as hwloc's has");
    walk.host_.name = info(machine, "HostName");
    if (walk.host_.name.empty()) walk.host_.name = info(xml.root(), "HostName");
    if (walk.host_.name.starts_with("localhost")) walk.host_.name = "";
    walk.count(machine);
    walk.give_each_cpu_one_node();
    walk.add_devices(machine, {});
    for (const auto each : xml.root()) walk.add_matrix(each);
    return fragment_of_host(xml.name(), origin::hwloc, std::move(walk.host_));
  }

 private:
  explicit reader(xml_file& xml) : xml_{&xml} {
    std::string_view version = xml.root().attribute("version").as_string("1");
    version_ = xml.number<int>(xml.root(), "version", take_until(version, '.')).value_or(1);
    if (version_ > 3) xml.fail(xml.root(), "hwloc's XML is read up to version 3; export that one");
  }

  static std::string_view subtype_of(pugi::xml_node object) {
    return object.attribute("subtype").value();
  }

  static void increment(std::optional<int>& count) { count = count.value_or(0) + 1; }

  void count(pugi::xml_node object) {
    const std::string_view type = object.attribute("type").value();
    if (type == "Package" || type == "Socket") increment(host_.packages);
    if (type == "Core") increment(host_.cores);
    if (type == "PU") increment(host_.hardware_threads);
    if (type == "NUMANode") {
      const int id = xml_->attribute<std::uint16_t>(object, "os_index").value_or(0);
      xml_->declare(object, fmt::format("NUMA node {}", id));
      host_.numa_nodes.push_back({id, xml_->bits(object, "cpuset"),
                                  xml_->attribute<std::uint64_t>(object, "local_memory")});
      if (subtype_of(object) == "GPUMemory") host_.numa_nodes.back().cpus.clear();
    }
    for (const auto child : object.children("object")) count(child);
  }

  /// hwloc gives a node of memory alone the CPUs of its neighbour, which has the lower number.
  void give_each_cpu_one_node() {
    sort_devices(host_);
    std::set<int> taken;
    for (auto& node : host_.numa_nodes) {
      std::erase_if(node.cpus, [&](int cpu) { return !taken.insert(cpu).second; });
    }
  }

  /// A device under the whole machine, or under a package of several nodes, has none.
  std::optional<int> only_node_with_cpus(const std::vector<int>& ids) const {
    std::optional<int> found;
    for (const auto& node : host_.numa_nodes) {
      if (node.cpus.empty() || !std::ranges::binary_search(ids, node.id)) continue;
      if (found) return std::nullopt;
      found = node.id;
    }
    return found;
  }

  void add_devices(pugi::xml_node object, topology::pci_place place) {
    const std::string_view type = object.attribute("type").value();
    if (!object.attribute("nodeset").empty()) {
      place.numa_node = only_node_with_cpus(xml_->bits(object, "nodeset"));
    }
    if (type == "PCIDev") {
      place.address = xml_->address(object, "pci_busid");
      return add_device(object, place);
    }
    if (type == "Bridge" && !object.attribute("pci_busid").empty()) {
      place.bridges.push_back(xml_->address(object, "pci_busid"));
    }
    for (const auto child : object.children("object")) add_devices(child, place);
  }

  void add_device(pugi::xml_node device, const topology::pci_place& place) {
    xml_->declare(device, place.address);
    const auto identity = identity_of(*xml_, device);
    const os_devices seen{*xml_, device, version_};
    if (subtype_of(device) == "NVSwitch" || identity.is_nvswitch()) {
      increment(host_.nvswitches);
    } else if (identity.is_gpu() || seen.has_gpu_driver()) {
      for (const auto each : seen.compute) {
        gpu_by_object_[each.attribute("gp_index").value()] = host_.gpus.size();
      }
      host_.gpus.emplace_back(gpu_of(*xml_, device, seen)).pci = place;
    } else if (identity.is_nic() || !seen.verbs.empty()) {
      for (auto& port : ports_of(*xml_, seen, identity)) {
        xml_->declare(device, fmt::format("port {} of {} {}", port.port, port.name, place.address));
        host_.nics.emplace_back(std::move(port)).pci = place;
      }
    }
  }

  static std::vector<std::string_view> words_in(pugi::xml_node matrix, const char* element) {
    std::vector<std::string_view> words;
    for (const auto each : matrix.children(element)) {
      for (auto rest = trimmed(each.child_value()); !rest.empty();)
        words.push_back(take_word(rest));
    }
    return words;
  }

  void add_matrix(pugi::xml_node matrix) {
    if (!std::string_view{matrix.name()}.starts_with("distances2")) return;
    const std::string_view name = matrix.attribute("name").as_string("NUMALatency");
    const bool is_of_nodes =
        name == "NUMALatency" && std::string_view{matrix.attribute("type").value()} == "NUMANode";
    if (!is_of_nodes && name != "NVLinkBandwidth") return;
    const auto objects = words_in(matrix, "indexes");
    std::vector<int> values;
    for (const auto word : words_in(matrix, "u64values")) {
      values.push_back(*xml_->number<int>(matrix, "a distance", word));
    }
    if (values.size() != objects.size() * objects.size()) {
      xml_->fail(matrix, fmt::format("a matrix over {} objects has {} values", objects.size(),
                                     values.size()));
    }
    is_of_nodes ? add_distances(objects, values) : add_bandwidths(objects, values);
  }

  void add_distances(const std::vector<std::string_view>& ids, const std::vector<int>& values) {
    std::vector<std::size_t> rows;
    for (const auto& node : host_.numa_nodes) {
      const auto row = std::ranges::find(ids, std::to_string(node.id));
      if (row == ids.end()) return;
      rows.push_back(static_cast<std::size_t>(row - ids.begin()));
    }
    for (std::size_t i = 0; i < rows.size(); ++i) {
      auto& distances = host_.numa_nodes[i].distances;
      distances.clear();
      for (const auto column : rows) distances.push_back(values[rows[i] * ids.size() + column]);
    }
  }

  /// The objects read `802` or `OSDev:802`, and the values are in MB/s.
  void add_bandwidths(const std::vector<std::string_view>& objects,
                      const std::vector<int>& values) {
    for (std::size_t row = 0; row < objects.size(); ++row) {
      const auto gpu = gpu_by_object_.find(objects[row].substr(objects[row].find(':') + 1));
      if (gpu == gpu_by_object_.end()) continue;
      double total = 0;
      for (std::size_t column = 0; column < objects.size(); ++column) {
        if (column != row) total += values[row * objects.size() + column];
      }
      host_.gpus[gpu->second].nvlink_gbyte_per_s = total / 1000;
    }
  }

  xml_file* xml_;
  int version_ = 1;
  topology::host host_;
  std::map<std::string_view, std::size_t> gpu_by_object_;
};

}  // namespace stint::detail::files::hwloc_xml
