#pragma once

#include <optional>
#include <string>

#include <stint/core/detail/json.hpp>
#include <stint/topology/cluster.hpp>
#include <stint/topology/detail/link_layer_names.hpp>

// The JSON form of the cluster graph, which docs/topology-files.md describes.
namespace stint::detail {

/// Unknown text is null. A writer leaves the member alone.
template <class Io>
void field_or_null(Io io, const char* key, std::string& text) {
  auto known = text.empty() ? std::nullopt : std::optional{text};
  io(key, known);
  if (known && *known != text) text = *known;
}

template <class Io>
void fields(Io io, topology::numa_node& node) {
  io("id", node.id);
  io("cpus", node.cpus);
  io("memory_bytes", node.memory_bytes);
  io("distances", node.distances);
}

template <class Io>
void fields(Io io, topology::pci_place& place) {
  field_or_null(io, "pci", place.address);
  io("numa_node", place.numa_node);
  io("bridges", place.bridges);
}

template <class Io>
void fields(Io io, topology::nvlink_fabric& fabric) {
  field_or_null(io, "cluster_uuid", fabric.cluster_uuid);
  io("clique", fabric.clique);
  io("is_complete", fabric.is_complete);
  io("is_healthy", fabric.is_healthy);
}

template <class Io>
void fields(Io io, topology::gpu& gpu) {
  fields(io, gpu.pci);
  field_or_null(io, "model", gpu.model);
  field_or_null(io, "uuid", gpu.uuid);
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
void fields(Io io, topology::nic& nic) {
  fields(io, nic.pci);
  field_or_null(io, "name", nic.name);
  io("port", nic.port);
  std::string layer = link_layer_name(nic.layer);
  io("layer", layer);
  if (link_layer_named(layer) != nic.layer) nic.layer = link_layer_named(layer);
  io("is_active", nic.is_active);
  io("gbit_per_s", nic.gbit_per_s);
  field_or_null(io, "guid", nic.guid);
  field_or_null(io, "leaf_switch", nic.leaf_switch);
}

template <class Io>
void fields(Io io, topology::host& host) {
  io("name", host.name);
  field_or_null(io, "nvlink_domain", host.where.nvlink_domain);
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
void fields(Io io, topology::network_switch& each) {
  io("name", each.name);
  io("neighbours", each.neighbours);
  io("gbit_per_s", each.gbit_per_s);
  io("aggregates", each.aggregates);
}

template <class Io>
void fields(Io io, topology::cluster& whole) {
  io("hosts", whole.hosts);
  io("switches", whole.switches);
  io("stray_nics", whole.stray_nics);
  io("block_sizes", whole.block_sizes);
}

}  // namespace stint::detail
