// Prints what discovery finds as JSON, with the binding of each local rank:
//   topology_probe [LOCAL_SIZE [LOCAL_RANK]]
// With a LOCAL_RANK it applies that rank's binding, and tells where its threads then run.
#include <sched.h>

#include <fstream>
#include <future>
#include <iostream>
#include <string>

#include <stint/core/detail/json.hpp>
#include <stint/launch/guarded_main.hpp>
#include <stint/topology/binding.hpp>
#include <stint/topology/discovery.hpp>
#include <stint/topology/kubernetes.hpp>

namespace {

namespace topology = stint::topology;
using stint::detail::json;

template <class T>
json plain(const T& value) {
  return stint::detail::json_writer::write(value);
}

json describe(const topology::pci_place& pci) {
  return {{"address", pci.address}, {"node", plain(pci.numa_node)}, {"bridges", pci.bridges}};
}

json describe(const topology::numa_node& node) {
  return {{"id", node.id}, {"cpus", node.cpus}, {"distances", node.distances}};
}

json describe(const topology::gpu& gpu) {
  auto out = describe(gpu.pci);
  out["model"] = gpu.model;
  out["uuid"] = gpu.uuid;
  out["memory"] = plain(gpu.memory_bytes);
  out["capability"] = plain(gpu.compute_capability);
  out["nvlinks"] = plain(gpu.nvlinks);
  out["module"] = plain(gpu.module);
  out["c2c"] = plain(gpu.has_c2c);
  out["clique"] = gpu.fabric ? json(gpu.fabric->clique) : json{};
  out["complete"] = gpu.fabric ? json(gpu.fabric->is_complete) : json{};
  out["healthy"] = gpu.fabric ? plain(gpu.fabric->is_healthy) : json{};
  return out;
}

json describe(const topology::nic& nic) {
  constexpr std::array layers{"unknown", "infiniband", "roce", "efa", "ethernet"};
  auto out = describe(nic.pci);
  out["name"] = nic.name;
  out["port"] = nic.port;
  out["layer"] = layers.at(static_cast<std::size_t>(nic.layer));
  out["active"] = plain(nic.is_active);
  out["gbit"] = plain(nic.gbit_per_s);
  out["guid"] = nic.guid;
  return out;
}

template <class T>
json describe(const std::vector<T>& items) {
  auto out = json::array();
  for (const auto& item : items) out.push_back(describe(item));
  return out;
}

json describe(const topology::host& host) {
  json out;
  out["name"] = host.name;
  out["domain"] = host.where.nvlink_domain;
  out["switches"] = host.where.switches;
  out["packages"] = plain(host.packages);
  out["cores"] = plain(host.cores);
  out["threads"] = plain(host.hardware_threads);
  out["nodes"] = describe(host.numa_nodes);
  out["gpus"] = describe(host.gpus);
  out["nics"] = describe(host.nics);
  out["nvswitches"] = plain(host.nvswitches);
  out["tray"] = plain(host.tray);
  out["slot"] = plain(host.slot);
  out["imex"] = plain(host.imex_channels);
  out["unknowns"] = host.unknowns;
  return out;
}

json describe(const topology::host& host, const topology::binding& chosen) {
  json out;
  out["gpu"] = chosen.gpu ? json(chosen.gpu->pci.address) : json{};
  out["ordinal"] = chosen.gpu_ordinal;
  out["nics"] = json::array();
  for (const auto& nic : chosen.nics) out["nics"].push_back(nic.name);
  out["cpus"] = chosen.cpus;
  out["memory_node"] = plain(chosen.memory_node);
  out["nccl"] = plain(topology::nccl_settings(host, chosen).variables());
  return out;
}

json describe_thread() {
  cpu_set_t mask{};
  ::sched_getaffinity(0, sizeof mask, &mask);
  json out;
  for (std::size_t cpu = 0; cpu < CPU_SETSIZE; ++cpu) {
    if (CPU_ISSET(cpu, &mask)) out["cpus"].push_back(cpu);
  }
  std::string address;
  std::string policy;
  std::ifstream{"/proc/thread-self/numa_maps"} >> address >> policy;
  out["policy"] = policy;
  return out;
}

json threads_under(const topology::binding& chosen) {
  std::promise<void> applied;
  auto earlier = std::async(std::launch::async, [&] {
    applied.get_future().wait();
    return describe_thread();
  });
  topology::apply(chosen);
  applied.set_value();
  json out;
  out["main"] = describe_thread();
  out["earlier"] = earlier.get();
  out["later"] = std::async(std::launch::async, describe_thread).get();
  return out;
}

}  // namespace

int main(int count, char** arguments) {
  return stint::guarded_main([&] {
    const auto variables = stint::environment::of_process();
    const auto labelled = topology::locate_in_kubernetes().value_or(topology::location{});
    const auto start = std::chrono::steady_clock::now();
    const auto host = topology::discover(variables, labelled);
    const stint::seconds spent = std::chrono::steady_clock::now() - start;

    auto out = describe(host);
    out["seconds"] = spent.count();
    const int size = count > 1 ? std::stoi(arguments[1]) : 0;
    for (int rank = 0; rank < size; ++rank) {
      out["ranks"].push_back(describe(host, topology::choose_binding(host, rank, size)));
    }
    if (count > 2) {
      out["applied"] = threads_under(topology::choose_binding(host, std::stoi(arguments[2]), size));
    }
    std::cout << stint::detail::to_line(out) << '\n';
  });
}
