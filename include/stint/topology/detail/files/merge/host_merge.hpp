#pragma once

#include <fmt/core.h>

#include <algorithm>
#include <optional>
#include <string>
#include <vector>

#include <stint/core/detail/text.hpp>
#include <stint/core/error.hpp>
#include <stint/topology/detail/files/fragment.hpp>
#include <stint/topology/detail/host_fields.hpp>
#include <stint/topology/detail/pci_identity.hpp>

// Merges what several files say of one host, and names the two files of a contradiction.
namespace stint::detail::files {

struct contradiction {
  std::string subject, first, second;
};

/// Merges one description of a host into another, apart from its name and location. Identities,
/// such as UUIDs, must agree. Tools measure the rest in different ways, so there a rule decides.
class host_merge {
 public:
  static std::optional<contradiction> apply(topology::host& into, const topology::host& from) {
    host_merge merge;
    merge.agree("the tray", into.tray, from.tray);
    merge.agree("the slot", into.slot, from.slot);
    for (const auto count : {&topology::host::packages, &topology::host::cores,
                             &topology::host::hardware_threads, &topology::host::nvswitches}) {
      into.*count = std::max(into.*count, from.*count);
    }
    if (into.fault.empty()) into.fault = from.fault;
    if (!into.imex_channels) into.imex_channels = from.imex_channels;
    for (const auto& each : from.unknowns) add_once(into.unknowns, each);
    for (const auto& each : from.unclassified) add_once(into.unclassified, each);
    merge_numa_nodes(into.numa_nodes, from.numa_nodes);
    merge.merge_gpus(into.gpus, from.gpus);
    merge.merge_nics(into.nics, from.nics);
    std::erase_if(into.unclassified, [&](const topology::pci_place& place) {
      return merge.classify(into.gpus, place) || merge.classify(into.nics, place);
    });
    sort_devices(into);
    return merge.found_;
  }

 private:
  template <class T>
  static void add_once(std::vector<T>& values, const T& value) {
    if (std::ranges::find(values, value) == values.end()) values.push_back(value);
  }

  static std::string text_of(const std::string& value) { return value; }
  static std::string text_of(const std::optional<int>& value) { return std::to_string(*value); }
  static std::string text_of(topology::link_layer layer) { return link_layer_name(layer); }
  static std::string text_of(const std::optional<topology::nvlink_fabric>& fabric) {
    return fmt::format("{}.{}", fabric->cluster_uuid, fabric->clique);
  }

  void report(const char* what, const std::string& first, const std::string& second) {
    if (found_) return;
    found_ = {device_.empty() ? what : fmt::format("{} of {}", what, device_), first, second};
  }

  template <class T>
  void agree(const char* what, T& into, const T& from) {
    if (into == T{}) into = from;
    if (from != T{} && from != into && text_of(from) != text_of(into)) {
      report(what, text_of(into), text_of(from));
    }
  }

  void merge_place(topology::pci_place& into, const topology::pci_place& from) {
    agree("the PCI address", into.address, from.address);
    agree("the NUMA node", into.numa_node, from.numa_node);
    if (from.bridges.size() > into.bridges.size()) into.bridges = from.bridges;
  }

  template <class Device>
  bool classify(std::vector<Device>& devices, const topology::pci_place& place) {
    device_ = place.address;
    bool is_known = false;
    for (auto& each : devices) {
      if (each.pci.address != place.address) continue;
      merge_place(each.pci, place);
      is_known = true;
    }
    return is_known;
  }

  static void merge_numa_nodes(std::vector<topology::numa_node>& into,
                               const std::vector<topology::numa_node>& from) {
    for (const auto& node : from) {
      const auto known = std::ranges::find(into, node.id, &topology::numa_node::id);
      if (known == into.end()) {
        into.push_back(node);
        continue;
      }
      known->cpus.insert(known->cpus.end(), node.cpus.begin(), node.cpus.end());
      sort_unique(known->cpus);
      known->memory_bytes = std::max(known->memory_bytes, node.memory_bytes);
      if (node.distances.size() > known->distances.size()) known->distances = node.distances;
    }
    for (auto& node : into) {
      if (node.distances.size() != into.size()) node.distances.clear();
    }
  }

  /// The driver's name is best. Kubernetes spells it with dashes.
  void merge_model(std::string& into, const std::string& from) {
    if (from.empty() || (is_from_pci_ids(from) && !into.empty())) return;
    if (!is_from_pci_ids(into) && normalised(into) != normalised(from))
      agree("the model", into, from);
    if (is_from_pci_ids(into) || contains(from, " ")) into = from;
  }

  void merge_gpu(topology::gpu& into, const topology::gpu& from) {
    device_ = fmt::format("GPU {}", from.pci.address.empty() ? into.pci.address : from.pci.address);
    merge_place(into.pci, from.pci);
    merge_model(into.model, from.model);
    agree("the UUID", into.uuid, from.uuid);
    agree("the compute capability", into.compute_capability, from.compute_capability);
    agree("the module", into.module, from.module);
    agree("the NVLink fabric", into.fabric, from.fabric);
    if (from.fabric) {
      into.fabric->is_complete = into.fabric->is_complete && from.fabric->is_complete;
      keep_least(into.fabric->is_healthy, from.fabric->is_healthy);
    }
    into.memory_bytes = std::max(into.memory_bytes, from.memory_bytes);
    keep_least(into.nvlinks, from.nvlinks);
    keep_least(into.has_c2c, from.has_c2c);
    keep_least(into.nvlink_gbyte_per_s, from.nvlink_gbyte_per_s);
    if (into.fault.empty()) into.fault = from.fault;
    if (into.aliases.empty()) into.aliases = from.aliases;
  }

  void merge_gpus(std::vector<topology::gpu>& into, const std::vector<topology::gpu>& from) {
    const auto address = [](const topology::gpu& gpu) -> const auto& { return gpu.pci.address; };
    const bool by_position = !into.empty() && !from.empty() &&
                             (address(into.back()).empty() || address(from.back()).empty());
    if (by_position && into.size() != from.size()) {
      return report("the number of GPUs", std::to_string(into.size()), std::to_string(from.size()));
    }
    if (into.empty()) into = from;
    for (std::size_t i = 0; i < from.size(); ++i) {
      const auto known = by_position || address(from[i]).empty()
                             ? into.begin() + static_cast<std::ptrdiff_t>(i)
                             : std::ranges::find(into, address(from[i]), address);
      known == into.end() ? into.push_back(from[i]) : merge_gpu(*known, from[i]);
    }
  }

  static bool is_same_port(const topology::nic& a, const topology::nic& b) {
    if (a.port != b.port) return false;
    if (!a.pci.address.empty() && !b.pci.address.empty()) return a.pci.address == b.pci.address;
    return a == b || (!a.name.empty() && a.name == b.name);
  }

  void merge_nic(topology::nic& into, const topology::nic& from) {
    using enum topology::link_layer;
    // The fabric knows a port by a description, such as HCA-1, and the host by its real name.
    if (into.name.empty() || (into.pci.address.empty() && !from.name.empty()))
      into.name = from.name;
    device_ = fmt::format("NIC {}", into.name.empty() ? into.pci.address : into.name);
    merge_place(into.pci, from.pci);
    // RDMA adapters also have Ethernet's PCI class.
    if (into.layer == ethernet && from.layer != unknown) into.layer = from.layer;
    if (from.layer != ethernet || into.layer == unknown) {
      agree("the link layer", into.layer, from.layer);
    }
    agree("the GUID", into.guid, from.guid);
    agree("the switch", into.leaf_switch, from.leaf_switch);
    keep_least(into.is_active, from.is_active);
    keep_least(into.gbit_per_s, from.gbit_per_s);
  }

  void merge_nics(std::vector<topology::nic>& into, const std::vector<topology::nic>& from) {
    const auto known_before = static_cast<std::ptrdiff_t>(into.size());
    for (const auto& nic : from) {
      const auto end = into.begin() + known_before;
      auto known = nic.guid.empty()
                       ? end
                       : std::ranges::find(into.begin(), end, nic.guid, &topology::nic::guid);
      if (known == end) {
        known =
            std::find_if(into.begin(), end, [&](auto& each) { return is_same_port(each, nic); });
      }
      known == end ? into.push_back(nic) : merge_nic(*known, nic);
    }
  }

  std::string device_;
  std::optional<contradiction> found_;
};

[[noreturn]] inline void throw_contradiction(const std::string& first_file,
                                             const std::string& second_file,
                                             const contradiction& about) {
  throw config_error{fmt::format("{} and {} disagree on {}: {} in the first, {} in the second",
                                 first_file, second_file, about.subject, about.first,
                                 about.second)};
}

/// A host's hardware as a template for others: without its serial numbers, place or link states.
inline topology::host template_of(topology::host host) {
  host.where = {};
  host.fault.clear();
  host.tray = host.slot = std::nullopt;
  host.imex_channels = std::nullopt;
  for (auto& gpu : host.gpus) {
    gpu.uuid = gpu.fault = "";
    gpu.fabric = std::nullopt;
  }
  for (auto& nic : host.nics) {
    nic.guid = nic.leaf_switch = "";
    nic.is_active = std::nullopt;
  }
  return host;
}

/// One file's description of one host.
struct host_record {
  const fragment* file;
  std::size_t index = 0;
  bool is_template = false;  ///< The file describes another host with the same hardware.

  const topology::host& host() const { return file->content.hosts[index]; }

  std::optional<contradiction> merge_into(topology::host& whole) const {
    return is_template ? host_merge::apply(whole, template_of(host()))
                       : host_merge::apply(whole, host());
  }
};

/// A host as it is merged from the records of all files.
struct merged_host {
  topology::host whole{};
  std::vector<host_record> records{};

  void add(const host_record& next) {
    if (records.empty()) {
      const auto name = whole.name;
      whole = next.is_template ? template_of(next.host()) : next.host();
      whole.name = name;
      whole.where = {};
    } else if (const auto found = next.merge_into(whole)) {
      find_contradicting_file(next, *found);
    }
    records.push_back(next);
  }

  bool accepts(const host_record& next) const {
    auto trial = whole;
    return !next.merge_into(trial);
  }

  bool has(origin from) const {
    return std::ranges::any_of(records, [&](auto& each) { return each.file->from == from; });
  }

 private:
  /// Replays the merge, to find the file with which `next` first stops fitting.
  [[noreturn]] void find_contradicting_file(const host_record& next, contradiction found) const {
    merged_host replay;
    for (const auto& each : records) {
      replay.add(each);
      if (!replay.accepts(next)) break;
    }
    found.subject += fmt::format(" of {}", whole.name.empty() ? "their host" : whole.name);
    throw_contradiction(replay.records.back().file->file, next.file->file, found);
  }
};

}  // namespace stint::detail::files
