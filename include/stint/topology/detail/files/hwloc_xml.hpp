#pragma once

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
#include <stint/topology/detail/files/hwloc_devices.hpp>

namespace stint::detail::files {

/// Reads `lstopo --of xml`, versions 1 to 3. libhwloc would refuse any version newer than itself.
class hwloc_reader {
 public:
  static fragment read(xml_file& xml) {
    hwloc_reader reader{xml};
    const auto machine = xml.root().child("object");
    if (!machine) xml.fail(xml.root(), "<topology> has no <object>, as hwloc's has");
    reader.host_.name = hwloc_xml::info(machine, "HostName");
    if (reader.host_.name.empty()) reader.host_.name = hwloc_xml::info(xml.root(), "HostName");
    if (reader.host_.name.starts_with("localhost")) reader.host_.name = "";
    reader.count(machine);
    reader.give_each_cpu_one_node();
    reader.add_devices(machine, {});
    for (const auto each : xml.root()) reader.add_matrix(each);
    return fragment_of_host(xml.name(), origin::hwloc, std::move(reader.host_));
  }

 private:
  explicit hwloc_reader(xml_file& xml) : xml_{&xml} {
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
    const auto identity = hwloc_xml::identity_of(*xml_, device);
    const hwloc_xml::os_devices seen{*xml_, device, version_};
    if (subtype_of(device) == "NVSwitch" || identity.is_nvswitch()) {
      increment(host_.nvswitches);
    } else if (identity.is_gpu() || seen.has_gpu_driver()) {
      for (const auto each : seen.compute) {
        gpu_by_object_[each.attribute("gp_index").value()] = host_.gpus.size();
      }
      host_.gpus.emplace_back(hwloc_xml::gpu_of(*xml_, device, seen)).pci = place;
    } else if (identity.is_nic() || !seen.verbs.empty()) {
      for (auto& port : hwloc_xml::ports_of(*xml_, seen, identity)) {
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

}  // namespace stint::detail::files
