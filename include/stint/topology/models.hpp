#pragma once

#include <cstdint>
#include <numeric>
#include <string>
#include <utility>

#include <stint/core/error.hpp>
#include <stint/topology/cluster.hpp>
#include <stint/topology/hostlist.hpp>

namespace stint::detail {

struct nvl72_design {
  std::string prefix;
  std::string gpu_model;
  std::uint64_t gpu_mebibytes;
  int compute_capability;
  double nic_gbit_per_s;
};

/// Two Grace CPUs, each with two GPUs and their NICs.
inline topology::host nvl72_tray(const nvl72_design& design) {
  constexpr int cores_per_cpu = 72;
  topology::host tray{
      .packages = 2, .cores = 2 * cores_per_cpu, .hardware_threads = 2 * cores_per_cpu};
  for (int id = 0; id < 2; ++id) {
    auto& cpus = tray.numa_nodes.emplace_back(topology::numa_node{.id = id}).cpus;
    cpus.resize(cores_per_cpu);
    std::iota(cpus.begin(), cpus.end(), id * cores_per_cpu);
  }
  for (int rail = 0; rail < 4; ++rail) {
    tray.gpus.push_back({.pci = {.numa_node = rail / 2},
                         .model = design.gpu_model,
                         .memory_bytes = design.gpu_mebibytes << 20U,
                         .compute_capability = design.compute_capability,
                         .nvlinks = 18,
                         .has_c2c = true,
                         .nvlink_gbyte_per_s = 900});
    tray.nics.push_back({.pci = {.numa_node = rail / 2},
                         .name = std::to_string(rail).insert(0, "rail"),
                         .layer = topology::link_layer::infiniband,
                         .is_active = true,
                         .gbit_per_s = design.nic_gbit_per_s});
  }
  return tray;
}

inline topology::cluster nvl72_racks(const nvl72_design& design, int racks) {
  constexpr std::size_t trays = 18;
  if (racks < 1 || std::cmp_greater(racks, max_hosts / trays)) {
    throw config_error{design.prefix + "-nvl72 takes from 1 to " +
                       std::to_string(max_hosts / trays) + " racks, not " + std::to_string(racks)};
  }
  auto tray = nvl72_tray(design);
  topology::cluster whole;
  topology::network_switch spine{.name = design.prefix + "-spine"};
  for (std::size_t number = 1; std::cmp_less_equal(number, racks); ++number) {
    const auto rack = design.prefix + "-r" + hostlist::padded(number, std::to_string(racks).size());
    tray.where = {rack, {spine.name, rack + "-rail[0-3]"}};
    for (auto& nic : tray.nics) {
      nic.leaf_switch = rack + "-" + nic.name;
      whole.switches.push_back({nic.leaf_switch, {spine.name}});
      spine.neighbours.push_back(nic.leaf_switch);
    }
    for (std::size_t index = 0; index < trays; ++index) {
      tray.name = rack + "-t" + hostlist::padded(index + 1, 2);
      tray.tray = static_cast<int>(index);
      whole.hosts.push_back(tray);
    }
  }
  whole.switches.push_back(std::move(spine));
  return whole;
}

}  // namespace stint::detail

// Clusters for planning. A rack is one NVLink domain of 18 hosts with four GPUs. The network varies
// by site; here each GPU has a NIC, each rack a leaf for each rail, and one spine joins the leaves.
namespace stint::topology {

inline cluster gb200_nvl72(int racks = 1) {
  return detail::nvl72_racks({"gb200", "NVIDIA GB200", 189'471, 100, 400}, racks);
}

inline cluster gb300_nvl72(int racks = 1) {
  return detail::nvl72_racks({"gb300", "NVIDIA GB300", 284'208, 103, 800}, racks);
}

}  // namespace stint::topology
