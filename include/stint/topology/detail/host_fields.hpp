#pragma once

#include <array>
#include <cstddef>
#include <string>

#include <stint/core/error.hpp>
#include <stint/topology/cluster.hpp>

// The members of the cluster graph's types, for packing a host into a message and for the JSON
// that docs/topology/topology-files.md describes. A device's PCI keys are among its own.
namespace stint::topology {

template <class Io>
void fields(Io io, numa_node& node) {
  io("id", node.id);
  io("cpus", node.cpus);
  io("memory_bytes", node.memory_bytes);
  io("distances", node.distances);
}

template <class Io>
void fields(Io io, pci_place& place) {
  io("pci", place.address);
  io("numa_node", place.numa_node);
  io("bridges", place.bridges);
}

template <class Io>
void fields(Io io, nvlink_fabric& fabric) {
  io("cluster_uuid", fabric.cluster_uuid);
  io("clique", fabric.clique);
  io("is_complete", fabric.is_complete);
  io("is_healthy", fabric.is_healthy);
}

template <class Io>
void fields(Io io, gpu& device) {
  fields(io, device.pci);
  io("model", device.model);
  io("uuid", device.uuid);
  io("memory_bytes", device.memory_bytes);
  io("compute_capability", device.compute_capability);
  io("nvlinks", device.nvlinks);
  io("fabric", device.fabric);
  io("module", device.module);
  io("has_c2c", device.has_c2c);
  io("aliases", device.aliases);
  io("nvlink_gbyte_per_s", device.nvlink_gbyte_per_s);
  io("fault", device.fault);
}

template <class Io>
void fields(Io io, nic& port) {
  fields(io, port.pci);
  io("name", port.name);
  io("port", port.port);
  io("layer", port.layer);
  io("is_active", port.is_active);
  io("gbit_per_s", port.gbit_per_s);
  io("guid", port.guid);
  io("leaf_switch", port.leaf_switch);
}

template <class Io>
void fields(Io io, host& machine) {
  io("name", machine.name);
  io("nvlink_domain", machine.where.nvlink_domain);
  io("switches", machine.where.switches);
  io("packages", machine.packages);
  io("cores", machine.cores);
  io("hardware_threads", machine.hardware_threads);
  io("numa_nodes", machine.numa_nodes);
  io("gpus", machine.gpus);
  io("nics", machine.nics);
  io("nvswitches", machine.nvswitches);
  io("tray", machine.tray);
  io("slot", machine.slot);
  io("imex_channels", machine.imex_channels);
  io("unknowns", machine.unknowns);
  io("unclassified", machine.unclassified);
  io("fault", machine.fault);
}

template <class Io>
void fields(Io io, network_switch& each) {
  io("name", each.name);
  io("neighbours", each.neighbours);
  io("gbit_per_s", each.gbit_per_s);
  io("aggregates", each.aggregates);
}

template <class Io>
void fields(Io io, cluster& whole) {
  io("hosts", whole.hosts);
  io("switches", whole.switches);
  io("stray_nics", whole.stray_nics);
  io("block_sizes", whole.block_sizes);
}

}  // namespace stint::topology

namespace stint::detail::files {

/// As JSON and messages spell them, in the order of the enumeration.
inline constexpr std::array link_layer_names{"unknown", "infiniband", "roce", "efa", "ethernet"};

inline const char* link_layer_name(topology::link_layer layer) {
  return link_layer_names.at(static_cast<std::size_t>(layer));
}

inline topology::link_layer link_layer_named(const std::string& name) {
  for (std::size_t i = 0; i < link_layer_names.size(); ++i) {
    if (name == link_layer_names[i]) return static_cast<topology::link_layer>(i);
  }
  throw config_error{"a link layer is infiniband, roce, efa, ethernet or unknown, not " + name};
}

}  // namespace stint::detail::files
