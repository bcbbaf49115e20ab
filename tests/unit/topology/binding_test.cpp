#include <sched.h>

#include <filesystem>
#include <fstream>
#include <random>
#include <string>
#include <thread>
#include <vector>

#include <stint/topology/binding.hpp>
#include <stint/topology/detail/binding/cpu_binding.hpp>
#include <stint/topology/detail/binding/transport_settings.hpp>
#include <stint/topology/detail/discovery/nvml_probe.hpp>
#include <stint/topology/detail/discovery/scheduler_probe.hpp>
#include <stint/topology/detail/discovery/verbs_probe.hpp>
#include <stint/topology/discovery.hpp>

#include "support.hpp"

using namespace stint::topology;
using stint::environment;

namespace {

using numbers = std::vector<int>;

void add_gpu(host& machine, std::optional<int> node, std::vector<std::string> bridges = {}) {
  const auto number = std::to_string(machine.gpus.size());
  machine.gpus.push_back(
      {.pci = {number, node, std::move(bridges)}, .uuid = "GPU-a" + number + "f"});
}

nic& add_nic(host& machine, std::string name, std::optional<int> node,
             std::vector<std::string> bridges = {}) {
  return machine.nics.emplace_back(nic{.pci = {"", node, std::move(bridges)},
                                       .name = std::move(name),
                                       .layer = link_layer::infiniband,
                                       .is_active = true,
                                       .gbit_per_s = 400});
}

/// With four CPUs on each node.
host processors(int nodes) {
  host machine{.hardware_threads = 4 * nodes};
  for (int id = 0; id < nodes; ++id) {
    auto& node = machine.numa_nodes.emplace_back(numa_node{.id = id});
    for (int cpu = 0; cpu < 4; ++cpu) node.cpus.push_back(4 * id + cpu);
    for (int other = 0; other < nodes; ++other) node.distances.push_back(other == id ? 10 : 40);
  }
  return machine;
}

/// Two GPUs and two NICs on each of two nodes, with no bridge in common.
host tray() {
  auto machine = processors(2);
  for (const char* name : {"a", "b", "c", "d"}) {
    const int node = machine.gpus.size() < 2 ? 0 : 1;
    add_gpu(machine, node);
    add_nic(machine, name, node);
  }
  return machine;
}

/// Each rank's, as `a+b c`.
std::string nics_of_ranks(const host& machine, int ranks, const environment& variables = {}) {
  std::string text;
  for (int rank = 0; rank < ranks; ++rank) {
    for (const auto& port : choose_binding(machine, rank, ranks, variables).nics) {
      text += port.name + '+';
    }
    if (text.ends_with('+')) text.pop_back();
    if (rank + 1 < ranks) text += ' ';
  }
  return text;
}

/// One character for each of four ranks: the number of its GPU, or `-`.
std::string gpus_of_ranks(const host& machine, const environment& variables) {
  std::string text;
  for (int rank = 0; rank < 4; ++rank) {
    const auto chosen = choose_binding(machine, rank, 4, variables);
    text += chosen.gpu ? chosen.gpu->pci.address : "-";
  }
  return text;
}

numbers nodes_of_ranks(const host& machine, int ranks, int local_size) {
  numbers nodes;
  nodes.reserve(static_cast<std::size_t>(ranks));
  for (int rank = 0; rank < ranks; ++rank) {
    nodes.push_back(choose_binding(machine, rank, local_size, {}).memory_node.value_or(-1));
  }
  return nodes;
}

std::string setting(const host& machine, const std::string& name) {
  return stint::detail::transport_settings(machine).text(name).value_or("unset");
}

/// As `domain: root leaf`.
std::string place_of(const std::map<std::string, std::string>& labels) {
  const auto where = stint::detail::location_of_labels(labels);
  auto text = where.nvlink_domain + ':';
  for (const auto& name : where.switches) text += ' ' + name;
  return text;
}

numbers own_cpus() {
  cpu_set_t mask{};
  ::sched_getaffinity(0, sizeof mask, &mask);
  numbers cpus;
  for (std::size_t cpu = 0; cpu < CPU_SETSIZE; ++cpu) {
    if (CPU_ISSET(cpu, &mask)) cpus.push_back(static_cast<int>(cpu));
  }
  return cpus;
}

}  // namespace

TEST_SUITE_BEGIN("binding");

TEST_CASE("a rank takes the visible GPU of its number") {
  const auto seeing = [](const char* list) {
    return gpus_of_ranks(tray(), {{"CUDA_VISIBLE_DEVICES", list}});
  };
  CHECK(gpus_of_ranks(tray(), {}) == "0123");
  CHECK(seeing("3, 1,0,2") == "3102");
  CHECK(seeing("GPU-a2f,GPU-a0") == "20--");
  CHECK(seeing("0,2,-1,1") == "02--");
  CHECK(seeing("1,2,1,3") == "12--");
  CHECK(seeing("2") == "2222");
  for (const char* none : {"", "4", "GPU-a", "MIG-a0f", "NoDevFiles"})
    CHECK(seeing(none) == "----");
  CHECK(choose_binding(tray(), 1, 2, {{"CUDA_VISIBLE_DEVICES", "3,2"}}).gpu_ordinal == 1);
  CHECK(gpus_of_ranks(tray(), {{"CUDA_VISIBLE_DEVICES", "2,3"}, {"SLURM_GPUS_PER_TASK", "2"}}) ==
        "2323");
  CHECK_FAILS(stint::config_error, "4 is not one of 4", choose_binding(tray(), 4, 4, {}));
  CHECK_FAILS(stint::config_error, "count from 0", choose_binding(tray(), -1, 0, {}));
}

TEST_CASE("tasks that each see one GPU and their own CPUs choose as if they saw all") {
  for (int rank = 0; rank < 4; ++rank) {
    auto seen = tray();
    for (auto& each : seen.gpus) {
      if (each.pci.address != std::to_string(rank)) each.uuid.clear();
    }
    // The scheduler has put ranks 1 and 2 on the far node.
    const int node = rank % 2;
    for (auto& each : seen.numa_nodes) each.cpus.resize(each.id == node ? 2 : 0);
    const auto chosen = choose_binding(seen, rank, 4, {{"CUDA_VISIBLE_DEVICES", "0"}});
    const auto in_full_view = choose_binding(tray(), rank, 4, {});
    CHECK(chosen.gpu == in_full_view.gpu);
    CHECK(chosen.gpu_ordinal == 0);
    CHECK(chosen.nics == in_full_view.nics);
    CHECK(chosen.cpus == numbers{4 * node, 4 * node + 1});
  }
}

TEST_CASE("a GPU whose node has no CPUs gets the nearest that has") {
  host machine{.numa_nodes = {{.id = 0, .cpus = {0, 1}, .distances = {10, 40, 120, 120}},
                              {.id = 1, .cpus = {2, 3}, .distances = {40, 10, 80, 80}},
                              {.id = 18, .distances = {120, 80, 10, 11}},
                              {.id = 19, .distances = {120, 80, 11, 10}}}};
  add_gpu(machine, 18);
  const auto chosen = choose_binding(machine, 0, 1, {});
  CHECK(chosen.cpus == numbers{2, 3});
  CHECK(chosen.memory_node == 1);

  machine.numa_nodes[2].distances.clear();
  CHECK(choose_binding(machine, 0, 1, {}).cpus.empty());
}

TEST_CASE("a GPU's rank is left alone where binding would not help") {
  auto machine = processors(2);
  SUBCASE("one node") {
    machine = processors(1);
    add_gpu(machine, 0);
  }
  SUBCASE("an unknown node") { add_gpu(machine, std::nullopt); }
  SUBCASE("a sliver of the node") {
    machine.numa_nodes[0].cpus = {0};
    add_gpu(machine, 0);
  }
  const auto chosen = choose_binding(machine, 0, 1, {});
  CHECK(chosen == binding{.gpu = machine.gpus[0]});
}

TEST_CASE("ranks without GPUs are spread over the nodes") {
  CHECK(nodes_of_ranks(processors(2), 4, 4) == numbers{0, 0, 1, 1});
  CHECK(nodes_of_ranks(processors(2), 3, 3) == numbers{0, 0, 1});
  CHECK(nodes_of_ranks(processors(2), 4, 0) == numbers{0, 1, 0, 1});
  CHECK(choose_binding(processors(4), 1, 2, {}) == binding{.cpus = {8, 9, 10, 11, 12, 13, 14, 15}});
  CHECK(choose_binding(processors(2), 0, 1, {}) == binding{});
  CHECK(choose_binding(processors(1), 1, 4, {}) == binding{});
  CHECK(choose_binding(host{}, 1, 4, {}) == binding{});

  auto half = processors(4);
  half.numa_nodes[0].cpus = half.numa_nodes[1].cpus = {};
  CHECK(nodes_of_ranks(half, 4, 4) == numbers{2, 2, 3, 3});
  CHECK(nodes_of_ranks(half, 2, 2) == numbers{-1, -1});  // The half may be each rank's own.

  auto without_memory = processors(2);
  without_memory.numa_nodes[1].memory_bytes = 0;
  CHECK(choose_binding(without_memory, 1, 2, {}) == binding{.cpus = {4, 5, 6, 7}});
  CHECK(nics_of_ranks(tray(), 6, {{"CUDA_VISIBLE_DEVICES", ""}}) == "a b a c d c");
}

TEST_CASE("two GPUs that are equally near two NICs each get their own") {
  auto machine = tray();
  CHECK(nics_of_ranks(machine, 4) == "a b c d");
  machine.nics.resize(2);
  CHECK(nics_of_ranks(machine, 4) == "a b a b");
}

TEST_CASE("a NIC without a node is used") {
  auto machine = tray();
  machine.nics[0].pci.numa_node.reset();
  CHECK(nics_of_ranks(machine, 4) == "b a c d");
  for (auto& port : machine.nics) port.pci.numa_node.reset();
  CHECK(nics_of_ranks(machine, 4) == "a b c d");
  machine.gpus.clear();
  CHECK(nics_of_ranks(machine, 4) == "a b c d");
}

TEST_CASE("NICs are balanced when there are fewer or more than GPUs") {
  auto machine = tray();
  machine.nics.clear();
  add_nic(machine, "a", 0);
  CHECK(nics_of_ranks(machine, 4) == "a a a a");
  add_nic(machine, "b", 1);
  CHECK(nics_of_ranks(machine, 4) == "a a b b");
  for (const char* name : {"c", "d", "e"}) add_nic(machine, name, 0);
  CHECK(nics_of_ranks(machine, 4) == "a+e c b d");
  for (const char* name : {"f", "g", "h"}) add_nic(machine, name, 1);
  CHECK(nics_of_ranks(machine, 4) == "a+c d+e b+f g+h");
  machine.nics[2].is_active = false;
  CHECK(nics_of_ranks(machine, 4) == "a d+e b+f g+h");
}

TEST_CASE("a port that fails moves only its own GPU to another rail") {
  auto machine = tray();
  machine.nics[0].is_active = false;
  CHECK(nics_of_ranks(machine, 4) == "b b c d");
  CHECK(setting(machine, "NCCL_IB_HCA") == "=b:1,c:1,d:1");
  machine.nics[1].is_active = false;
  CHECK(nics_of_ranks(machine, 4) == "c d c d");
  machine.nics[2].is_active = machine.nics[3].is_active = false;
  add_nic(machine, "eth0", 0).layer = link_layer::ethernet;
  CHECK(nics_of_ranks(machine, 4) == "eth0 eth0 eth0 eth0");
  CHECK(setting(machine, "NCCL_IB_HCA") == "unset");
}

TEST_CASE("ports without cables take no GPU's turn") {
  auto machine = tray();
  for (const int node : {0, 0, 1, 1}) add_nic(machine, "unused", node).is_active = false;
  CHECK(nics_of_ranks(machine, 4) == "a b c d");
}

TEST_CASE("storage and front-end NICs are left out") {
  auto machine = tray();
  CHECK(setting(machine, "NCCL_IB_HCA") == "unset");
  auto& other = add_nic(machine, "storage", 0);
  SUBCASE("of another kind") { other.layer = link_layer::roce; }
  SUBCASE("slower") { other.gbit_per_s = 200; }
  SUBCASE("as fast, but behind no GPU's bridge") {
    for (std::size_t i = 0; i < 4; ++i) {
      machine.gpus[i].pci.bridges = machine.nics[i].pci.bridges = {std::to_string(i)};
    }
  }
  CHECK(nics_of_ranks(machine, 4) == "a b c d");
  CHECK(setting(machine, "NCCL_IB_HCA") == "=a:1,b:1,c:1,d:1");
}

TEST_CASE("a compute port at half its rate stays, and one at a quarter goes") {
  auto machine = tray();
  machine.nics[3].gbit_per_s = 200;
  CHECK(nics_of_ranks(machine, 4) == "a b c d");
  machine.nics[3].gbit_per_s = 100;
  CHECK(nics_of_ranks(machine, 4) == "a b c c");
}

TEST_CASE("NCCL is told only of ports that verbs could open") {
  auto machine = tray();
  add_nic(machine, "storage", 0).layer = link_layer::roce;
  SUBCASE("a container that has only one") {
    for (std::size_t i = 0; i < 4; ++i) machine.nics[i].is_active.reset();
    CHECK(nics_of_ranks(machine, 2) == "storage storage");
  }
  SUBCASE("no verbs") {
    for (auto& port : machine.nics) port.is_active.reset();
  }
  SUBCASE("EFA") {
    for (std::size_t i = 0; i < 4; ++i) machine.nics[i].layer = link_layer::efa;
  }
  SUBCASE("a name that NCCL would split") { machine.nics[0].name = "a:b"; }
  CHECK(setting(machine, "NCCL_IB_HCA") == "unset");
}

TEST_CASE("a host in an NVLink domain needs an IMEX channel, unless all do without") {
  auto machine = tray();
  auto& fabric = machine.gpus[0].fabric;
  fabric = {.cluster_uuid = "00000000-0000-0000-0000-000000000001", .is_complete = true};
  const auto require = [&](const environment& users = {}) {
    stint::detail::require_imex_channel(machine, machine.gpus[0], users);
  };
  CHECK_NOTHROW(require());
  machine.imex_channels = numbers{0};
  CHECK_NOTHROW(require());
  machine.imex_channels->clear();
  CHECK_FAILS(stint::config_error, "no IMEX channel", require());
  CHECK(setting(machine, "NCCL_MNNVL_ENABLE") == "unset");
  CHECK_NOTHROW(require({{"NCCL_MNNVL_ENABLE", "0"}}));
  fabric->cluster_uuid.back() = '0';
  CHECK_NOTHROW(require());
}

TEST_CASE("the user's NCCL settings are never overridden") {
  const test::scratch_dir folder;
  const auto file = folder.path("nccl.conf");
  auto machine = tray();
  machine.nics[0].is_active = false;
  const auto chosen = choose_binding(machine, 0, 4, {});
  const auto is_set = [&](const environment& users) {
    return nccl_settings(machine, chosen, users).text("NCCL_IB_HCA").has_value();
  };
  const environment naming_file{{"NCCL_CONF_FILE", file}};
  const bool has_system_setting =
      stint::detail::with_nccl_files(naming_file).variables().contains("NCCL_IB_HCA");

  std::ofstream{file} << "#NCCL_IB_HCA=mine\nNCCL_DEBUG=WARN\n";
  CHECK(is_set(naming_file) != has_system_setting);
  CHECK(nccl_settings(machine, {}, naming_file).variables().empty());
  CHECK(!is_set({{"NCCL_IB_HCA", "mine"}}));
  CHECK(!is_set({{"NCCL_IB_HCA", ""}}));
  std::ofstream{file} << "NCCL_DEBUG=WARN\nNCCL_IB_HCA==mine";
  CHECK(!is_set(naming_file));
  const environment elsewhere{{"NCCL_CONF_FILE", folder.path("absent")}};
  CHECK(stint::detail::with_nccl_files(elsewhere, file).text("NCCL_IB_HCA") == "=mine");
}

TEST_CASE("a thread is never given a CPU that it did not have") {
  const auto all = own_cpus();
  std::vector<numbers> seen;
  std::jthread{[&] {
    for (const auto& cpus :
         {numbers{-1, 8191, 100'000}, numbers{all.back()}, all, numbers{all[0]}}) {
      stint::detail::narrow_thread_to(0, cpus);
      seen.push_back(own_cpus());
    }
  }}.join();
  CHECK(seen == std::vector<numbers>{all, {all.back()}, {all.back()}, {all.back()}});
}

TEST_CASE("discovery lists the CPUs that the process may use") {
  numbers cpus;
  for (const auto& node : discover({}).numa_nodes) {
    cpus.insert(cpus.end(), node.cpus.begin(), node.cpus.end());
  }
  std::ranges::sort(cpus);
  CHECK(cpus == own_cpus());
}

TEST_CASE("rates, addresses and IMEX channels are read from the kernel's files") {
  const test::scratch_dir root;
  const auto device = root.path("pci0010:00/0010:00:00.0/0010:03:00.1/mlx5_core.sf.2/infiniband/x");
  std::filesystem::create_directories(device + "/ports/2");
  for (const auto& [text, rate] : {std::pair{"2.5 Gb/sec (1X SDR)", 2.5},
                                   {"400 Gb/sec (4X NDR)", 400},
                                   {"800 Gb/sec (4X XDR)", 800}}) {
    std::ofstream{device + "/ports/2/rate"} << text << '\n';
    CHECK(stint::detail::rate_of_port(device, 2) == rate);
  }
  CHECK(!stint::detail::rate_of_port(device, 1));
  std::filesystem::create_directory_symlink(device, root.path("link"));
  CHECK(stint::detail::pci_address_above(root.path("link")) == "0010:03:00.1");

  for (const char* name : {"channel10", "channel2", "channels"})
    std::ofstream{root.path(name)} << "";
  CHECK(stint::detail::imex_channels_in(root.path()) == numbers{2, 10});
  CHECK(stint::detail::imex_channels_in(root.path("absent")).empty());
}

TEST_CASE("each family of node labels gives a location") {
  CHECK(place_of({{"kubernetes.io/hostname", "n1"}}) == ":");
  CHECK(place_of({{"nvidia.com/gpu.clique", "ab-cd.32766"},
                  {"ds.coreweave.com/nvlink.domain", "r"}}) == "ab-cd.32766:");
  CHECK(place_of({{"nvidia.com/gpu.clique", "00000000-0000-0000-0000-000000000000.0"}}) == ":");
  CHECK(place_of({{"accelerator.topograph.run/domain", "d"},
                  {"fabric.topograph.run/tier-0", "leaf"},
                  {"fabric.topograph.run/tier-1", "spine"}}) == "d: spine leaf");
  CHECK(place_of({{"network.topology.nvidia.com/accelerator", "d"},
                  {"network.topology.nvidia.com/leaf", "leaf"},
                  {"network.topology.nvidia.com/core", "core"}}) == "d: core leaf");
  CHECK(place_of({{"ds.coreweave.com/nvlink.domain", "r"},
                  {"ib.coreweave.cloud/fabric", "f"},
                  {"ib.coreweave.cloud/superpod", "1"},
                  {"ib.coreweave.cloud/leafgroup", "1"},
                  {"node.coreweave.cloud/datahall", "h"}}) == "r: f f/1 f/1/h/1");
  CHECK(place_of({{"topology.k8s.aws/ultraserver-id", "u"},
                  {"topology.k8s.aws/network-node-layer-1", "nn-a"},
                  {"topology.k8s.aws/network-node-layer-2", "nn-b"},
                  {"topology.k8s.aws/network-node-layer-3", "nn-c"}}) == "u: nn-a nn-b nn-c");
  std::map<std::string, std::string> gke{{"cloud.google.com/gce-topology-block", "b"},
                                         {"cloud.google.com/gce-topology-subblock", "s"},
                                         {"cloud.google.com/gce-topology-host", "h"}};
  CHECK(place_of(gke) == ": b b/s");
  gke["cloud.google.com/gke-accelerator"] = "nvidia-gb200";
  CHECK(place_of(gke) == "b/s: b b/s");
}

TEST_SUITE_END();

TEST_CASE("any location comes back from Slurm's address and from labels, however they are spaced") {
  std::mt19937 random{1};
  const auto word = [&] { return "w-" + std::to_string(random() % 1000); };
  for (int round = 0; round < 300; ++round) {
    stint::topology::location where;
    std::string address;
    std::string pattern;
    std::string labels;
    for (auto tier = random() % 4 + 1; tier-- > 0;) {
      address += where.switches.emplace_back(word()) + ".";
      pattern += "switch.";
      labels.insert(random() % 2 * labels.size(),
                    fmt::format("fabric.topograph.run/tier-{}{}=\"{}\"{}", tier,
                                std::string(random() % 3, ' '), where.switches.back(),
                                random() % 2 == 0 ? "\r\n" : "\n\n"));
    }
    const auto node = word() + (random() % 2 == 0 ? ".example.org" : "");
    std::vector<std::string> unknowns;
    REQUIRE(stint::detail::location_in_slurm({{"SLURM_TOPOLOGY_ADDR", address + node},
                                              {"SLURM_TOPOLOGY_ADDR_PATTERN", pattern + "node"},
                                              {"SLURMD_NODENAME", node}},
                                             unknowns) == where);
    const auto nowhere = [](const std::string& /*cause*/) { return stint::topology::location{}; };
    REQUIRE(stint::detail::location_in_labels(labels, nowhere) == where);
  }
}
