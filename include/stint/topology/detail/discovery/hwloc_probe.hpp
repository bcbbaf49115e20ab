#pragma once

#include <fmt/core.h>
#include <hwloc.h>

#include <algorithm>
#include <fstream>
#include <new>
#include <optional>
#include <string>
#include <utility>

#include <stint/core/detail/posix.hpp>
#include <stint/core/detail/system.hpp>
#include <stint/core/environment.hpp>
#include <stint/topology/detail/pci_identity.hpp>

static_assert(HWLOC_API_VERSION >= 0x20100, "stint needs hwloc 2.1 or later");

namespace stint::detail {

/// Asks hwloc for a host's processors, memory and PCI tree. It also lists devices that this process
/// may not use, so that all processes of the host see the same.
class hwloc_probe {
 public:
  static void add_to(topology::host& host, const environment& variables) {
    hwloc_topology_t raw = nullptr;
    if (hwloc_topology_init(&raw) != 0) throw std::bad_alloc{};
    const scope_exit destroy{[raw] { hwloc_topology_destroy(raw); }};
    const hwloc_probe probe{raw, host};
    if (!probe.load(variables)) return;
    host.packages = probe.count(HWLOC_OBJ_PACKAGE);
    host.cores = probe.count(HWLOC_OBJ_CORE);
    host.hardware_threads = probe.count(HWLOC_OBJ_PU);
    probe.add_numa_nodes();
    probe.add_distances();
    probe.add_devices();
  }

 private:
  hwloc_probe(hwloc_topology_t machine, topology::host& host) : machine_{machine}, host_{&host} {}

  bool load(const environment& variables) const {
    // The GPU components start CUDA or OpenCL, x86 moves the thread to every CPU in turn, and pci
    // adds only names to what Linux tells.
    for (const char* component :
         {"cuda", "nvml", "opencl", "rsmi", "levelzero", "gl", "x86", "pci"}) {
      hwloc_topology_set_components(machine_, HWLOC_TOPOLOGY_COMPONENTS_FLAG_BLACKLIST, component);
    }
    hwloc_topology_set_flags(machine_, HWLOC_TOPOLOGY_FLAG_INCLUDE_DISALLOWED);
    hwloc_topology_set_cache_types_filter(machine_, HWLOC_TYPE_FILTER_KEEP_NONE);
    hwloc_topology_set_io_types_filter(machine_, HWLOC_TYPE_FILTER_KEEP_IMPORTANT);
    hwloc_topology_set_type_filter(machine_, HWLOC_OBJ_PCI_DEVICE, HWLOC_TYPE_FILTER_KEEP_ALL);

    std::string source = "this machine";
    int status = 0;
    if (const auto shape = variables.text("HWLOC_SYNTHETIC")) {
      source = fmt::format("HWLOC_SYNTHETIC '{}'", *shape);
      status = hwloc_topology_set_synthetic(machine_, shape->c_str());
    } else if (const auto file = variables.text("HWLOC_XMLFILE")) {
      source = fmt::format("HWLOC_XMLFILE '{}'", *file);
      status = hwloc_topology_set_xml(machine_, file->c_str());
    }
    if (status == 0 && hwloc_topology_load(machine_) == 0) return true;
    const auto cause = errno_text();
    host_->unknowns.push_back(fmt::format("hwloc: cannot load {}: {}", source, cause));
    return false;
  }

  bool is_live() const { return hwloc_topology_is_thissystem(machine_) != 0; }

  std::optional<int> count(hwloc_obj_type_t type) const {
    const int number = hwloc_get_nbobjs_by_type(machine_, type);
    return number > 0 ? std::optional{number} : std::nullopt;
  }

  hwloc_obj_t next_node(hwloc_obj_t after) const {
    return hwloc_get_next_obj_by_type(machine_, HWLOC_OBJ_NUMANODE, after);
  }

  /// hwloc gives a node of memory alone (HBM, CXL) the CPUs that are near it. A CPU's own node is
  /// the narrowest that has it, and of those the first.
  hwloc_obj_t node_of_cpu(int cpu) const {
    const auto order = [](hwloc_obj_t node) {
      return std::pair{hwloc_bitmap_weight(node->cpuset), node->os_index};
    };
    hwloc_obj_t own = nullptr;
    for (auto* node = next_node(nullptr); node != nullptr; node = next_node(node)) {
      if (hwloc_bitmap_isset(node->cpuset, static_cast<unsigned>(cpu)) == 0) continue;
      if (own == nullptr || order(node) < order(own)) own = node;
    }
    return own;
  }

  std::size_t index_of_node(unsigned id) const {
    const auto& nodes = host_->numa_nodes;
    const auto found = std::ranges::find(nodes, static_cast<int>(id), &topology::numa_node::id);
    return static_cast<std::size_t>(found - nodes.begin());
  }

  void add_numa_nodes() const {
    const auto* ids = hwloc_topology_get_topology_nodeset(machine_);
    for (int id = hwloc_bitmap_first(ids); id >= 0; id = hwloc_bitmap_next(ids, id)) {
      const auto* node = hwloc_get_numanode_obj_by_os_index(machine_, static_cast<unsigned>(id));
      if (node == nullptr) continue;
      host_->numa_nodes.push_back({.id = id, .memory_bytes = node->attr->numanode.local_memory});
    }

    auto* usable = hwloc_bitmap_alloc_full();
    if (usable == nullptr) throw std::bad_alloc{};
    const scope_exit release{[usable] { hwloc_bitmap_free(usable); }};
    if (is_live() && hwloc_get_cpubind(machine_, usable, HWLOC_CPUBIND_PROCESS) != 0) {
      hwloc_bitmap_fill(usable);
    }
    hwloc_bitmap_and(usable, usable, hwloc_topology_get_allowed_cpuset(machine_));
    for (int cpu = hwloc_bitmap_first(usable); cpu >= 0; cpu = hwloc_bitmap_next(usable, cpu)) {
      if (const auto* node = node_of_cpu(cpu)) {
        host_->numa_nodes[index_of_node(node->os_index)].cpus.push_back(cpu);
      }
    }
  }

  void add_distances() const {
    unsigned found = 1;
    hwloc_distances_s* matrix = nullptr;
    hwloc_distances_get_by_type(machine_, HWLOC_OBJ_NUMANODE, &found, &matrix,
                                HWLOC_DISTANCES_KIND_MEANS_LATENCY, 0);
    if (matrix == nullptr) return;
    const scope_exit release{[&] { hwloc_distances_release(machine_, matrix); }};
    const std::size_t size = matrix->nbobjs;
    if (size != host_->numa_nodes.size()) return;
    for (std::size_t from = 0; from < size; ++from) {
      auto& row = host_->numa_nodes[index_of_node(matrix->objs[from]->os_index)].distances;
      row.resize(size);
      for (std::size_t to = 0; to < size; ++to) {
        row[index_of_node(matrix->objs[to]->os_index)] =
            static_cast<int>(matrix->values[from * size + to]);
      }
    }
  }

  std::optional<int> node_of_device(hwloc_obj_t device, const std::string& address) const {
    // hwloc places a device by the CPUs near it, so it loses a node that has none.
    if (int id = -1; is_live() &&
                     std::ifstream{"/sys/bus/pci/devices/" + address + "/numa_node"} >> id &&
                     id >= 0) {
      return id;
    }
    const auto* above = hwloc_get_non_io_ancestor_obj(machine_, device);
    if (hwloc_bitmap_weight(above->nodeset) == 1) return hwloc_bitmap_first(above->nodeset);
    const auto* cpus = above->cpuset;
    const auto* node =
        hwloc_bitmap_iszero(cpus) != 0 ? nullptr : node_of_cpu(hwloc_bitmap_first(cpus));
    if (node == nullptr || hwloc_bitmap_isincluded(cpus, node->cpuset) == 0) return std::nullopt;
    return static_cast<int>(node->os_index);
  }

  static std::string address_of(const hwloc_obj_attr_u::hwloc_pcidev_attr_s& pci) {
    return spell_pci_address(pci.domain, pci.bus, pci.dev, pci.func);
  }

  topology::pci_place place_of(hwloc_obj_t device) const {
    topology::pci_place place{.address = address_of(device->attr->pcidev)};
    place.numa_node = node_of_device(device, place.address);
    for (const auto* above = device->parent; above->type == HWLOC_OBJ_BRIDGE;
         above = above->parent) {
      if (above->attr->bridge.upstream_type != HWLOC_OBJ_BRIDGE_PCI) continue;
      place.bridges.insert(place.bridges.begin(), address_of(above->attr->bridge.upstream.pci));
    }
    return place;
  }

  static std::string name_below(hwloc_obj_t device, hwloc_obj_osdev_type_t kind) {
    for (const auto* child = device->io_first_child; child != nullptr;
         child = child->next_sibling) {
      const bool fits = child->type == HWLOC_OBJ_OS_DEVICE && child->attr->osdev.type == kind;
      if (fits && child->name != nullptr) return child->name;
    }
    return {};
  }

  /// The state of an RDMA port is left to libibverbs, which lists only those that can be used.
  topology::nic nic_of(hwloc_obj_t device, pci_identity identity) const {
    using enum topology::link_layer;
    topology::nic nic{.pci = place_of(device),
                      .name = name_below(device, HWLOC_OBJ_OSDEV_OPENFABRICS)};
    nic.layer = identity.layer(!nic.name.empty());
    // Another vendor's Ethernet with verbs may be iWARP.
    if (nic.layer == roce && identity.vendor != pci_identity::mellanox) nic.layer = unknown;
    if (nic.name.empty()) nic.name = name_below(device, HWLOC_OBJ_OSDEV_NETWORK);
    if (is_live() && nic.layer == ethernet && !nic.name.empty()) read_interface(nic);
    return nic;
  }

  static void read_interface(topology::nic& nic) {
    const auto folder = "/sys/class/net/" + nic.name;
    const auto state = first_line_of(folder + "/operstate");
    if (!state.empty() && state != "unknown") nic.is_active = state == "up";
    if (int mbit = 0; state == "up" && std::ifstream{folder + "/speed"} >> mbit && mbit > 0) {
      nic.gbit_per_s = mbit / 1000.0;
    }
  }

  void add_devices() const {
    for (auto* device = hwloc_get_next_pcidev(machine_, nullptr); device != nullptr;
         device = hwloc_get_next_pcidev(machine_, device)) {
      const auto& pci = device->attr->pcidev;
      const pci_identity identity{pci.class_id, pci.vendor_id, pci.device_id};
      if (identity.is_gpu() && identity.vendor == pci_identity::nvidia) {
        host_->gpus.push_back({.pci = place_of(device)});
      } else if (identity.is_nvswitch()) {
        host_->nvswitches = host_->nvswitches.value_or(0) + 1;
      } else if (identity.is_nic()) {
        host_->nics.push_back(nic_of(device, identity));
      }
    }
  }

  hwloc_topology_t machine_;
  topology::host* host_;
};

}  // namespace stint::detail
