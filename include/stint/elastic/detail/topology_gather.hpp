#pragma once

#include <algorithm>
#include <map>
#include <set>
#include <string>
#include <utility>

#include <stint/elastic/control_group.hpp>
#include <stint/topology/detail/host_fields.hpp>
#include <stint/topology/switches.hpp>

// Templates, so that only a program that asks for the cluster graph compiles them.
namespace stint::detail {

/// A host's processes may each have been granted other CPUs and GPUs.
template <class Host>
void add_view(Host& whole, const Host& view) {
  for (const auto& seen : view.numa_nodes) {
    const auto known = std::ranges::find(whole.numa_nodes, seen.id, &topology::numa_node::id);
    if (known == whole.numa_nodes.end()) continue;
    std::set cpus(known->cpus.begin(), known->cpus.end());
    cpus.insert(seen.cpus.begin(), seen.cpus.end());
    known->cpus.assign(cpus.begin(), cpus.end());
  }
  const auto address_of = [](const auto& gpu) { return gpu.pci.address; };
  for (const auto& seen : view.gpus) {
    const auto at = std::ranges::lower_bound(whole.gpus, seen.pci.address, {}, address_of);
    if (at == whole.gpus.end() || at->pci.address != seen.pci.address) {
      whole.gpus.insert(at, seen);
    } else if (at->uuid.empty()) {
      *at = seen;
    }
  }
}

/// Collective. The graph of the ranks' hosts, from what each has found out about its `own`.
template <class Host>
topology::cluster gather_topology(control_group& ranks, const Host& own) {
  std::map<std::string, Host> hosts;
  for (const auto& view : ranks.distinct("the hosts", own)) {
    const auto [whole, is_new] = hosts.emplace(view.name, view);
    if (!is_new) add_view(whole->second, view);
  }
  topology::cluster graph;
  for (auto& [name, each] : hosts) graph.hosts.push_back(std::move(each));
  graph.switches = topology::switches_on_paths(graph.hosts);
  return graph;
}

}  // namespace stint::detail
