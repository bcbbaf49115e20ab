#pragma once

#include <fmt/core.h>
#include <hwloc.h>

#include <algorithm>
#include <new>
#include <optional>
#include <string>
#include <utility>

#include <stint/core/detail/posix.hpp>
#include <stint/core/detail/system.hpp>
#include <stint/core/environment.hpp>
#include <stint/topology/detail/pci_identity.hpp>

static_assert(HWLOC_API_VERSION >= 0x20100, "stint needs hwloc 2.1 or later");

// Asks hwloc for a host's processors, memory and PCI tree. It also lists devices that this process
// may not use, so that all processes of the host see the same.

namespace stint::detail::hwloc_probe {

inline bool load(hwloc_topology_t machine, const environment& variables, topology::host& host) {
  // The GPU components start CUDA or OpenCL, x86 moves the thread to every CPU in turn, and pci
  // adds only names to what Linux tells.
  for (const char* each : {"cuda", "nvml", "opencl", "rsmi", "levelzero", "gl", "x86", "pci"}) {
    hwloc_topology_set_components(machine, HWLOC_TOPOLOGY_COMPONENTS_FLAG_BLACKLIST, each);
  }
  hwloc_topology_set_flags(machine, HWLOC_TOPOLOGY_FLAG_INCLUDE_DISALLOWED);
  hwloc_topology_set_cache_types_filter(machine, HWLOC_TYPE_FILTER_KEEP_NONE);
  hwloc_topology_set_io_types_filter(machine, HWLOC_TYPE_FILTER_KEEP_IMPORTANT);
  hwloc_topology_set_type_filter(machine, HWLOC_OBJ_PCI_DEVICE, HWLOC_TYPE_FILTER_KEEP_ALL);

  std::string source = "this machine";
  int status = 0;
  if (const auto shape = variables.text("HWLOC_SYNTHETIC")) {
    source = fmt::format("HWLOC_SYNTHETIC '{}'", *shape);
    status = hwloc_topology_set_synthetic(machine, shape->c_str());
  } else if (const auto file = variables.text("HWLOC_XMLFILE")) {
    source = fmt::format("HWLOC_XMLFILE '{}'", *file);
    status = hwloc_topology_set_xml(machine, file->c_str());
  }
  if (status == 0 && hwloc_topology_load(machine) == 0) return true;
  host.unknowns.push_back(fmt::format("hwloc: cannot load {}: {}", source, errno_text()));
  return false;
}

inline bool is_live(hwloc_topology_t machine) { return hwloc_topology_is_thissystem(machine) != 0; }

inline std::vector<int> members_of(hwloc_const_bitmap_t set) {
  std::vector<int> all;
  for (int at = -1; (at = hwloc_bitmap_next(set, at)) >= 0;) all.push_back(at);
  return all;
}

/// hwloc gives a node of memory alone (HBM, CXL) the CPUs that are near it. A CPU's own node is
/// the narrowest that has it, and of those the first.
inline hwloc_obj_t node_of_cpu(hwloc_topology_t machine, int cpu) {
  const auto order = [](hwloc_obj_t node) {
    return std::pair{hwloc_bitmap_weight(node->cpuset), node->os_index};
  };
  hwloc_obj_t own = nullptr;
  hwloc_obj_t node = nullptr;
  while ((node = hwloc_get_next_obj_by_type(machine, HWLOC_OBJ_NUMANODE, node)) != nullptr) {
    if (hwloc_bitmap_isset(node->cpuset, static_cast<unsigned>(cpu)) == 0) continue;
    if (own == nullptr || order(node) < order(own)) own = node;
  }
  return own;
}

inline std::vector<int> usable_cpus(hwloc_topology_t machine) {
  auto* usable = hwloc_bitmap_alloc();
  if (usable == nullptr) throw std::bad_alloc{};
  const scope_exit release{[usable] { hwloc_bitmap_free(usable); }};
  if (!is_live(machine) || hwloc_get_cpubind(machine, usable, HWLOC_CPUBIND_PROCESS) != 0) {
    hwloc_bitmap_fill(usable);
  }
  hwloc_bitmap_and(usable, usable, hwloc_topology_get_allowed_cpuset(machine));
  return members_of(usable);
}

inline void add_numa_nodes(hwloc_topology_t machine, topology::host& host) {
  std::vector<hwloc_obj_t> nodes;
  for (const int id : members_of(hwloc_topology_get_topology_nodeset(machine))) {
    auto* node = hwloc_get_numanode_obj_by_os_index(machine, static_cast<unsigned>(id));
    if (node == nullptr) continue;
    nodes.push_back(node);
    host.numa_nodes.push_back({.id = id, .memory_bytes = node->attr->numanode.local_memory});
  }
  for (const int cpu : usable_cpus(machine)) {
    const auto own = std::ranges::find(nodes, node_of_cpu(machine, cpu));
    if (own != nodes.end()) host.numa_nodes.begin()[own - nodes.begin()].cpus.push_back(cpu);
  }

  unsigned found = 1;
  hwloc_distances_s* matrix = nullptr;
  hwloc_distances_get_by_type(machine, HWLOC_OBJ_NUMANODE, &found, &matrix,
                              HWLOC_DISTANCES_KIND_MEANS_LATENCY, 0);
  if (matrix == nullptr) return;
  for (std::size_t from = 0; from < nodes.size() && matrix->nbobjs == nodes.size(); ++from) {
    for (auto* to : nodes) {
      hwloc_uint64_t there = 0;
      hwloc_uint64_t back = 0;
      hwloc_distances_obj_pair_values(matrix, nodes[from], to, &there, &back);
      host.numa_nodes[from].distances.push_back(static_cast<int>(there));
    }
  }
  hwloc_distances_release(machine, matrix);
}

inline std::optional<int> node_of_device(hwloc_topology_t machine, hwloc_obj_t device,
                                         const std::string& address) {
  // hwloc places a device by the CPUs near it, so it loses a node that has none.
  const auto stated =
      integer_in<int>(first_line_of("/sys/bus/pci/devices/" + address + "/numa_node"));
  if (is_live(machine) && stated >= 0) return stated;
  const auto* above = hwloc_get_non_io_ancestor_obj(machine, device);
  if (hwloc_bitmap_weight(above->nodeset) == 1) return hwloc_bitmap_first(above->nodeset);
  const auto* cpus = above->cpuset;
  const auto* node = node_of_cpu(machine, hwloc_bitmap_first(cpus));
  if (node == nullptr || hwloc_bitmap_isincluded(cpus, node->cpuset) == 0) return std::nullopt;
  return static_cast<int>(node->os_index);
}

inline topology::pci_place place_of(hwloc_topology_t machine, hwloc_obj_t device) {
  const auto address_of = [](const hwloc_obj_attr_u::hwloc_pcidev_attr_s& pci) {
    return spell_pci_address(pci.domain, pci.bus, pci.dev, pci.func);
  };
  topology::pci_place place{.address = address_of(device->attr->pcidev)};
  place.numa_node = node_of_device(machine, device, place.address);
  for (const auto* above = device->parent; above->type == HWLOC_OBJ_BRIDGE; above = above->parent) {
    if (above->attr->bridge.upstream_type != HWLOC_OBJ_BRIDGE_PCI) continue;
    place.bridges.insert(place.bridges.begin(), address_of(above->attr->bridge.upstream.pci));
  }
  return place;
}

inline std::string name_below(hwloc_obj_t device, hwloc_obj_osdev_type_t kind) {
  for (const auto* child = device->io_first_child; child != nullptr; child = child->next_sibling) {
    const bool fits = child->type == HWLOC_OBJ_OS_DEVICE && child->attr->osdev.type == kind;
    if (fits && child->name != nullptr) return child->name;
  }
  return {};
}

/// The state of an RDMA port is left to libibverbs, which lists only those that can be used.
inline topology::nic nic_of(hwloc_topology_t machine, hwloc_obj_t device, pci_identity identity) {
  using enum topology::link_layer;
  topology::nic nic{place_of(machine, device), name_below(device, HWLOC_OBJ_OSDEV_OPENFABRICS)};
  nic.layer = identity.layer(!nic.name.empty());
  // Another vendor's Ethernet with verbs may be iWARP.
  if (nic.layer == roce && identity.vendor != pci_identity::mellanox) nic.layer = unknown;
  if (nic.name.empty()) nic.name = name_below(device, HWLOC_OBJ_OSDEV_NETWORK);
  if (!is_live(machine) || nic.layer != ethernet || nic.name.empty()) return nic;

  const auto folder = "/sys/class/net/" + nic.name;
  const auto state = first_line_of(folder + "/operstate");
  if (!state.empty() && state != "unknown") nic.is_active = state == "up";
  const int mbit = state == "up" ? leading_integer<int>(first_line_of(folder + "/speed")) : 0;
  if (mbit > 0) nic.gbit_per_s = mbit / 1000.0;
  return nic;
}

inline void add_to(topology::host& host, const environment& variables) {
  hwloc_topology_t machine = nullptr;
  if (hwloc_topology_init(&machine) != 0) throw std::bad_alloc{};
  const scope_exit destroy{[machine] { hwloc_topology_destroy(machine); }};
  if (!load(machine, variables, host)) return;
  const auto count = [&](hwloc_obj_type_t type) {
    const int number = hwloc_get_nbobjs_by_type(machine, type);
    return number > 0 ? std::optional{number} : std::nullopt;
  };
  host.packages = count(HWLOC_OBJ_PACKAGE);
  host.cores = count(HWLOC_OBJ_CORE);
  host.hardware_threads = count(HWLOC_OBJ_PU);
  add_numa_nodes(machine, host);
  for (hwloc_obj_t each = nullptr; (each = hwloc_get_next_pcidev(machine, each)) != nullptr;) {
    const auto& pci = each->attr->pcidev;
    const pci_identity identity{pci.class_id, pci.vendor_id, pci.device_id};
    if (identity.is_gpu() && identity.vendor == pci_identity::nvidia) {
      host.gpus.push_back({.pci = place_of(machine, each)});
    } else if (identity.is_nvswitch()) {
      host.nvswitches = host.nvswitches.value_or(0) + 1;
    } else if (identity.is_nic()) {
      host.nics.push_back(nic_of(machine, each, identity));
    }
  }
}

}  // namespace stint::detail::hwloc_probe
