#pragma once

#include <algorithm>
#include <array>
#include <charconv>
#include <string>
#include <type_traits>

#include <stint/core/detail/json.hpp>
#include <stint/topology/cluster.hpp>
#include <stint/topology/detail/link_layer_names.hpp>

// The JSON form of the cluster graph, which docs/topology/topology-files.md describes.
namespace stint::detail {

template <class Io>
void json_form(Io& io, topology::numa_node& node) {
  io("id", node.id);
  io("cpus", node.cpus);
  io("memory_bytes", node.memory_bytes);
  io("distances", node.distances);
}

template <class Io>
void json_form(Io& io, topology::pci_place& place) {
  io("pci", place.address);
  io("numa_node", place.numa_node);
  io("bridges", place.bridges);
}

template <class Io>
void json_form(Io& io, topology::nvlink_fabric& fabric) {
  io("cluster_uuid", fabric.cluster_uuid);
  io("clique", fabric.clique);
  io("is_complete", fabric.is_complete);
  io("is_healthy", fabric.is_healthy);
}

template <class Io>
void json_form(Io& io, topology::gpu& gpu) {
  json_form(io, gpu.pci);
  io("model", gpu.model);
  io("uuid", gpu.uuid);
  io("memory_bytes", gpu.memory_bytes);
  io("compute_capability", gpu.compute_capability);
  io("nvlinks", gpu.nvlinks);
  io("fabric", gpu.fabric);
  io("module", gpu.module);
  io("has_c2c", gpu.has_c2c);
  io("aliases", gpu.aliases);
  io("nvlink_gbyte_per_s", gpu.nvlink_gbyte_per_s);
}

template <class Io>
void json_form(Io& io, topology::nic& nic) {
  json_form(io, nic.pci);
  io("name", nic.name);
  io("port", nic.port);
  io("layer", nic.layer);
  io("is_active", nic.is_active);
  io("gbit_per_s", nic.gbit_per_s);
  io("guid", nic.guid);
  io("leaf_switch", nic.leaf_switch);
}

template <class Io>
void json_form(Io& io, topology::host& host) {
  io("name", host.name);
  io("nvlink_domain", host.where.nvlink_domain);
  io("switches", host.where.switches);
  io("packages", host.packages);
  io("cores", host.cores);
  io("hardware_threads", host.hardware_threads);
  io("numa_nodes", host.numa_nodes);
  io("gpus", host.gpus);
  io("nics", host.nics);
  io("nvswitches", host.nvswitches);
  io("tray", host.tray);
  io("slot", host.slot);
  io("imex_channels", host.imex_channels);
  io("unknowns", host.unknowns);
  io("unclassified", host.unclassified);
}

template <class Io>
void json_form(Io& io, topology::network_switch& each) {
  io("name", each.name);
  io("neighbours", each.neighbours);
  io("gbit_per_s", each.gbit_per_s);
  io("aggregates", each.aggregates);
}

template <class Io>
void json_form(Io& io, topology::cluster& whole) {
  io("hosts", whole.hosts);
  io("switches", whole.switches);
  io("stray_nics", whole.stray_nics);
  io("block_sizes", whole.block_sizes);
}

/// Writes straight to text: JSON values for a large cluster would take seconds and gigabytes.
/// Empty text is unknown, and becomes null.
class cluster_writer {
 public:
  /// Adds members to an object that `out` has opened.
  explicit cluster_writer(std::string& out) : out_{&out} {}

  template <class T>
  void operator()(const char* key, const T& member) {
    separate();
    out_->append("\"").append(key).append("\":");
    write(member);
  }

 private:
  void separate() {
    if (out_->back() != '{' && out_->back() != '[') out_->push_back(',');
  }

  void write(const std::string& text) {
    const auto is_plain = [](char c) { return c >= ' ' && c <= '~' && c != '"' && c != '\\'; };
    if (text.empty()) {
      out_->append("null");
    } else if (std::ranges::all_of(text, is_plain)) {
      out_->append("\"").append(text).append("\"");
    } else {
      out_->append(to_line(text));
    }
  }

  template <class T>
  void write(const T& value) {
    if constexpr (std::is_same_v<T, bool>) {
      out_->append(value ? "true" : "false");
    } else if constexpr (std::is_arithmetic_v<T>) {
      std::array<char, 32> digits{};
      out_->append(digits.data(), std::to_chars(digits.begin(), digits.end(), value).ptr);
    } else if constexpr (std::is_enum_v<T>) {
      write(std::string{link_layer_name(value)});
    } else if constexpr (requires { value.has_value(); }) {
      value ? write(*value) : write(std::string{});
    } else if constexpr (requires { value.begin(); }) {
      out_->push_back('[');
      for (const auto& each : value) {
        separate();
        write(each);
      }
      out_->push_back(']');
    } else {
      out_->push_back('{');
      json_form(*this, const_cast<T&>(value));  // A writer changes nothing.
      out_->push_back('}');
    }
  }

  std::string* out_;
};

}  // namespace stint::detail
