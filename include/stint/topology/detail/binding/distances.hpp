#pragma once

#include <algorithm>
#include <optional>
#include <string>

#include <stint/topology/cluster.hpp>

namespace stint::detail {

/// The distance between two NUMA nodes, if the firmware gives it.
inline std::optional<int> distance_between_nodes(const topology::host& host, int from, int to) {
  const auto& nodes = host.numa_nodes;
  for (const auto& node : nodes) {
    if (node.id != from || node.distances.size() != nodes.size()) continue;
    for (std::size_t index = 0; index < nodes.size(); ++index) {
      if (nodes[index].id == to) return node.distances[index];
    }
  }
  return std::nullopt;
}

inline int shared_bridges(const topology::pci_place& a, const topology::pci_place& b) {
  return static_cast<int>(std::ranges::mismatch(a.bridges, b.bridges).in1 - a.bridges.begin());
}

/// A common bus is all that some virtual machines show of a PCI switch.
inline bool are_on_one_bus(const topology::pci_place& a, const topology::pci_place& b) {
  const auto end = a.address.rfind(':');
  return end != std::string::npos && b.address.starts_with(a.address.substr(0, end + 1));
}

/// Orders pairs of devices from near to far: behind one PCI bridge, on one bus, on one NUMA node
/// (0), unknown, and on different nodes by their distance.
inline int device_distance(const topology::host& host, const topology::pci_place& a,
                           const topology::pci_place& b) {
  if (const int shared = shared_bridges(a, b); shared > 0) return -1 - shared;
  if (!a.numa_node || !b.numa_node) return 1;
  if (a.numa_node == b.numa_node) return are_on_one_bus(a, b) ? -1 : 0;
  return 2 + distance_between_nodes(host, *a.numa_node, *b.numa_node).value_or(0);
}

}  // namespace stint::detail
