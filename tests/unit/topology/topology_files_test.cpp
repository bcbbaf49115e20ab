#include <array>
#include <set>

#include "topology_files_support.hpp"

using namespace stint::topology;
using namespace test;

namespace {

constexpr std::array all_samples{"tree.conf",  "block.conf", "scontrol.txt", "topology.yaml",
                                 "smi.xml",    "nccl.xml",   "hwloc.xml",    "ibnetdiscover.txt",
                                 "nodes.json", "graph.json"};

std::string repeated(const std::string& text, int times) {
  std::string all;
  for (int i = 0; i < times; ++i) all += text;
  return all;
}

std::string as_utf16(const std::string& ascii, bool big_endian) {
  std::string wide = big_endian ? "\xfe\xff" : "\xff\xfe";
  for (const char c : ascii) wide.append({big_endian ? '\0' : c, big_endian ? c : '\0'});
  return wide;
}

/// Hosts in racks, with a leaf for each rack, as each scheduler would write them.
struct random_racks {
  std::map<std::string, location> expected;
  std::string conf, yaml, nodes;

  explicit random_racks(dice& roll) {
    std::vector<names> racks(1 + roll.index(5));
    for (std::size_t i = 0, count = racks.size() + roll.index(40); i < count; ++i) {
      const auto rack = i < racks.size() ? i : roll.index(racks.size());
      const auto name = fmt::format("p{}-n{:0{}}", roll.below(2), i, 1 + roll.below(3));
      racks[rack].push_back(name);
      expected[name] = {fmt::format("b{}", rack), {"top", fmt::format("s{}", rack)}};
      nodes += fmt::format(
          R"({0}{{"metadata":{{"name":"{1}","labels":{{"nvidia.com/gpu.clique":"b{2}",)"
          R"("fabric.topograph.run/tier-0":"s{2}","fabric.topograph.run/tier-1":"top"}}}}}})",
          i == 0 ? "" : ",", name, rack);
    }
    nodes = fmt::format(R"({{"items":[{}]}})", nodes);
    conf = fmt::format("SwitchName=top Switches=s[0-{}]\n", racks.size() - 1);
    auto tree = fmt::format("- tree:\n    switches:\n    - switch: top\n      children: s[0-{}]\n",
                            racks.size() - 1);
    yaml = "- block:\n    blocks:\n";
    for (std::size_t i = 0; i < racks.size(); ++i) {
      const auto list = compress_hostlist(racks[i]);
      conf += fmt::format("SwitchName=s{0} Nodes={1}\nBlockName=b{0} Nodes={1}\n", i, list);
      tree += fmt::format("    - switch: s{}\n      nodes: {}\n", i, list);
      yaml += fmt::format("    - block: b{}\n      nodes: {}\n", i, list);
    }
    yaml += tree;
  }
};

/// A host's GPUs over two NUMA nodes, in no order, as each tool would write them.
struct random_host {
  std::map<std::string, int> node_by_address;
  std::string hwloc, nccl, smi;

  explicit random_host(dice& roll) {
    for (int node = 0; node < 2; ++node) {
      hwloc += fmt::format(R"(<object type="Package" nodeset="0x{0}">)"
                           R"(<object type="NUMANode" os_index="{1}" cpuset="0x{0}"/>)",
                           1 << node, node);
      nccl += fmt::format(R"(<cpu numaid="{}">)", node);
      for (int left = 1 + roll.below(4); left > 0; --left) {
        const auto address = fmt::format("{:04x}:{:02x}:00.0", roll.below(32), roll.below(256));
        if (!node_by_address.emplace(address, node).second) continue;
        hwloc += fmt::format(R"(<object type="PCIDev" pci_busid="{}" pci_type="0302"/>)", address);
        nccl += fmt::format(R"(<pci busid="{}" class="0x030200"/>)", address);
        smi += fmt::format(R"(<gpu id="0000{}"/>)", address);
      }
      hwloc += "</object>";
      nccl += "</cpu>";
    }
    hwloc = fmt::format(R"(<topology version="2.0"><object>{}</object></topology>)", hwloc);
    nccl = fmt::format("<system>{}</system>", nccl);
    smi = fmt::format("<nvidia_smi_log>{}</nvidia_smi_log>", smi);
  }
};

}  // namespace

TEST_SUITE_BEGIN("topology_files");

TEST_CASE("Slurm's three syntaxes give one graph") {
  const auto tree = parse(sample("tree.conf"));
  CHECK(names_in(tree) == names{"n1", "n2", "n3", "n4"});
  CHECK(tree.hosts[2].where == location{"", {"spine", "leaf2"}});
  CHECK(tree.switches == std::vector<network_switch>{{"leaf1", {"spine"}},
                                                     {"leaf2", {"spine"}},
                                                     {"spine", {"leaf1", "leaf2"}}});
  CHECK(parse(sample("scontrol.txt")) == tree);

  const auto blocks = parse(sample("block.conf"));
  CHECK(blocks.hosts[2].where == location{"rack2", {}});
  CHECK(blocks.block_sizes == std::vector{2, 4});
  CHECK(parse("BlockName=rack1 BlockIndex=0 Nodes=n[1-2] BlockSize=2\n"
              "BlockName=rack2 BlockIndex=1 Nodes=n[3-4] BlockSize=2\n"
              "BlockName=spare BlockIndex=2 Nodes=(null) BlockSize=2\n"
              "AggregatedBlock=rack[1-2] BlockIndex=3 Nodes=n[1-4] BlockSize=4\n")
            .hosts == blocks.hosts);
  CHECK(parse(sample("topology.yaml")) == parse(sample("tree.conf") + sample("block.conf")));
}

TEST_CASE("of several trees in topology.yaml, the default wins and a disjoint one is kept apart") {
  const auto whole = parse(
      "- {topology: old, tree: {switches: [{switch: s, nodes: 'n[1-3]'}]}}\n"
      "- {topology: cpu, tree: {switches: [{switch: t, nodes: [c1, c2]}]}}\n"
      "- {topology: new, cluster_default: true, tree: {switches: [{switch: t, nodes: n1}]}}\n");
  CHECK(host_named(whole, "n1").where.switches == names{"t"});
  CHECK(host_named(whole, "n2").where.switches.empty());
  CHECK(host_named(whole, "c2").where.switches == names{"cpu/t"});
}

TEST_CASE("nvidia-smi gives GPUs, their fabric and the tray") {
  const auto host = read_files({sample_path("smi.xml")}).hosts.at(0);
  const std::string uuid = "11111111-2222-3333-4444-555555555555";
  CHECK(host.name == "smi");
  CHECK(host.where.nvlink_domain == uuid + ".32766");
  CHECK(host.tray == 3);
  CHECK(host.slot == 7);
  CHECK(host.gpus.at(1) == gpu{.pci = {"0009:0a:00.0"},
                               .model = "NVIDIA GB300",
                               .uuid = "GPU-aaaaaaaa-0000-0000-0000-000000000001",
                               .memory_bytes = std::uint64_t{284'208} << 20U,
                               .fabric = nvlink_fabric{uuid, 32766, true, true},
                               .module = 1,
                               .has_c2c = true});
}

TEST_CASE("a zero UUID, or a registration that has not succeeded, gives no NVLink domain") {
  const auto smi = sample("smi.xml");
  const auto zero = parse(replaced(smi, "11111111-2222-3333-4444-555555555555",
                                   "00000000-0000-0000-0000-000000000000"));
  CHECK(zero.hosts[0].gpus[0].fabric->is_complete);
  CHECK(zero.hosts[0].where.nvlink_domain.empty());
  CHECK(parse(replaced(smi, "Completed", "In Progress")).hosts[0].where.nvlink_domain.empty());
  CHECK(parse(replaced(smi, "Success", "Timeout")).hosts[0].where.nvlink_domain.empty());

  auto split = smi;
  split.replace(split.find("32766"), 5, "1");
  CHECK(parse(split).hosts[0].where.nvlink_domain.empty());
  CHECK(parse(split).hosts[0].unknowns == names{"its GPUs are not all in one NVLink domain"});
}

TEST_CASE("a NIC on NUMA node -1 is usable, and its locality is unknown") {
  const auto host = parse(sample("nccl.xml")).hosts.at(0);
  CHECK(host.numa_nodes == std::vector<numa_node>{{0, {0, 1}}, {1, {2, 3}}});
  CHECK(host.nics.at(0).pci == pci_place{"0008:0b:00.0", 0, {"0008:00:00.0"}});
  CHECK(host.nics.at(1) == nic{{"0010:01:00.0"}, "mlx5_1", 1, link_layer::infiniband, {}, 400});
  CHECK(host.gpus.at(0).nvlinks == 18);
  CHECK(!host.nvswitches);
  CHECK(!parse(sample("hwloc.xml")).hosts[0].nics.at(1).pci.numa_node);
}

TEST_CASE("hwloc's three versions give one host") {
  const auto text = sample("hwloc.xml");
  const auto host = parse(text).hosts.at(0);
  CHECK(host.name == "n1.example.com");
  CHECK(std::vector{*host.packages, *host.cores, *host.hardware_threads} == std::vector{2, 2, 4});
  CHECK(host.numa_nodes.at(2) == numa_node{2, {}, 1U << 30U, {80, 120, 10}});
  CHECK(host.gpus.at(0).pci == pci_place{"0008:0a:00.0", 0, {"0008:00:00.0"}});
  CHECK(host.nics.at(0).name == "mlx5_0");
  CHECK(host.nics.at(0).guid == "0000000000000011");
  CHECK(host.nics.at(0).is_active == true);

  auto third = replaced(text, R"(version="2.0")", R"(version="3.0")");
  third = replaced(third, R"(osdev_type="3")", R"(osdev_type="48")");
  third = replaced(third, R"(osdev_type="2")", R"(osdev_type="16")");
  CHECK(parse(replaced(third, R"(osdev_type="1")", R"(osdev_type="12")")).hosts[0] == host);

  const auto first = parse(R"(<topology><object type="Machine" nodeset="0x3">
      <object type="NUMANode" os_index="0" cpuset="0x1" nodeset="0x1"><object type="Socket"/></object>
      <object type="NUMANode" os_index="1" cpuset="0x2" nodeset="0x2"><object type="Socket"/>
        <object type="PCIDev" pci_busid="0000:81:00.0" pci_type="0302 [10de:15f8] [10de:118f] a1"/>
      </object></object></topology>)");
  CHECK(first.hosts[0].packages == 2);
  CHECK(first.hosts[0].gpus.at(0).pci.numa_node == 1);
}

TEST_CASE("ibnetdiscover gives ports, their leaves and the way down") {
  const auto text = sample("ibnetdiscover.txt");
  const auto whole = parse(text);
  CHECK(whole.hosts.at(1).where.switches == names{"core", "rail[1-2]"});
  CHECK(whole.hosts.at(1).nics.at(1) ==
        nic{{}, "mlx5_1", 1, link_layer::infiniband, true, 400, "0000000000000022", "rail2"});
  CHECK(whole.switches.at(0) == network_switch{"core", {"rail1", "rail2"}, 400});
  CHECK(parse(replaced(text, "4xNDR", "2xHDR")).hosts[0].nics[0].gbit_per_s == 100);
  CHECK(parse(replaced(text, ";rail2:", ";rail1:")).hosts[0].nics[1].leaf_switch ==
        "S-00000000000000a2");

  const auto strays = parse(replaced(text, "n1 HCA-2", "MT4129 ConnectX7   Mellanox Technologies"));
  CHECK(names_in(strays) == names{"n1", "n2"});
  CHECK(strays.stray_nics.at(0).guid == "0000000000000012");
}

TEST_CASE("Kubernetes gives a list of nodes, or one") {
  const auto whole = parse(sample("nodes.json"));
  CHECK(whole.hosts.at(1).where ==
        location{"99999999-2222-3333-4444-555555555555.32766", {"top", "right"}});
  CHECK(whole.hosts.at(1).gpus.size() == 2);
  CHECK(whole.switches.at(2) == network_switch{"top", {"left", "right"}});
  const auto sliced = parse(R"({"kind": "Node", "status": {"capacity": {"nvidia.com/gpu": "32"}},
      "metadata": {"name": "a", "labels": {"nvidia.com/gpu.replicas": "4"}}})");
  CHECK(sliced.hosts.at(0).gpus.size() == 8);
}

TEST_CASE("the JSON form reads back as the same cluster") {
  for (const std::string name : all_samples) {
    CAPTURE(name);
    const auto whole = parse(sample(name));
    CHECK(parse(as_json(whole)) == whole);
  }
  CHECK(parse(as_json(gb200_nvl72(2))) == gb200_nvl72(2));
}

TEST_CASE("UTF-16 beyond ASCII reads as its UTF-8 does, and half a pair is refused") {
  const auto wide = [](const std::u16string& text) {
    return std::string(reinterpret_cast<const char*>(text.data()), 2 * text.size());
  };
  CHECK(parse(wide(u"\ufeffSwitchName=\u00e9\u20ac\U0001f600 Nodes=n1")) ==
        parse("SwitchName=\u00e9\u20ac\U0001f600 Nodes=n1"));
  CHECK_THROWS_WITH(parse(wide(u"\ufeffSwitchName=\xd83d Nodes=n1")),
                    doctest::Contains{"is not valid UTF-16"});
}

TEST_CASE("files read the same however they were saved") {
  for (const std::string name : all_samples) {
    CAPTURE(name);
    const auto text = sample(name);
    const auto windows = replaced(text, "\n", "\r\n");
    const names variants{windows,
                         replaced(text, "\n", "\r"),
                         replaced(text, "\n", "  \n\n"),
                         text.substr(0, text.size() - 1),
                         fmt::format("\xef\xbb\xbf{}", windows),
                         as_utf16(windows, false),
                         as_utf16(text, true),
                         fmt::format("\x1b[01;32mme@head\x1b[0m:~$ cat file\n{}", text),
                         fmt::format("$ cat file\n{}$ ", text),
                         fmt::format("[root@head ~]# show --it=all\n{}[root@head ~]#\n", text),
                         fmt::format("(base) me@login:/tmp$ show > file\n{}", text),
                         fmt::format("PS C:\\Users\\me> type file\n{}PS C:\\Users\\me>", text),
                         fmt::format("\n# From the admins.\n```\n{}```\n", text)};
    for (std::size_t i = 0; i < variants.size(); ++i) {
      CAPTURE(i);
      CHECK(parse(variants[i]) == parse(text));
    }
  }
  CHECK(parse("switchname = leaf1  NODES=n1, n2 # the left\n"
              "SWITCHNAME=\"leaf2\" \\\n  Nodes=n[3,\\\n  4] Switches= LinkSpeed=1\n"
              "\tSwitches=leaf[1-2] SwitchName=spine") == parse(sample("tree.conf")));
  const auto yaml = sample("topology.yaml");
  CHECK(parse(replaced(replaced(yaml, "nodes:", "Nodes:"), "block_sizes", "BlockSizes")) ==
        parse(yaml));
  const auto smi = sample("smi.xml");
  CHECK(parse(replaced(smi, "cliqueId", "clique_id")) == parse(smi));
}

TEST_CASE("a broken file gives its name, the line and the cause") {
  struct damage {
    const char *file, *from, *to, *message;
  };
  for (const auto& each : std::initializer_list<damage>{
           {"tree.conf", "n[1-2]", "n[1-2", "in:2: the hostlist 'n[1-2' has a [ without a ]"},
           {"tree.conf", "LinkSpeed", "Sped", "in:3: 'sped' is not a key"},
           {"tree.conf", "n3,n4", "n3 n4", "in:3: expected Key=value"},
           {"tree.conf", "leaf1 Nodes=n[1-2]", "\"a Nodes=b\"", "in:2: 'a Nodes=b' is not a name"},
           {"tree.conf", "=leaf2", "=leaf1", "in:3: switch leaf1 is already defined on line 2"},
           {"tree.conf", "leaf[1-2]", "leaf[1-3]", "in:4: switch spine lists switch leaf3"},
           {"tree.conf", " Switches", "\nSwitches", "in:5: the line has no SwitchName"},
           {"block.conf", "n[3-4]", "n[2-4]", "in:2: n2 is in block rack2, and in block rack1 on"},
           {"block.conf", "2,4", "2,x", "in:3: 'x' is not a size"},
           {"topology.yaml", "nodes: n3", "node: n3", "in:11: 'node' is none of the keys"},
           {"topology.yaml", "n3,n4", "[n3", "is not valid YAML"},
           {"topology.yaml", "n3,n4", "n[4-3]", "in:11: the hostlist"},
           {"topology.yaml", "- topology: racks", "---\n- topology: racks", "in:13: a second"},
           {"smi.xml", "284208 MiB", "278 GB", "in:15: total is '278 GB'"},
           {"smi.xml", "00000009:", "00000008:", "in:27: 0008:0a:00.0 is listed twice"},
           {"smi.xml", "</nvidia_smi_log>", "", "is it cut short?"},
           {"smi.xml", "</nvidia_smi_log>", "</nvidia_smi_log>\n<a/>", "in:50: a second document"},
           {"nccl.xml", "0009:0a:00.0", "9", "in:17: busid is '9', not a PCI address"},
           {"nccl.xml", "system", "html", "in:1: 'html' is not the root"},
           {"hwloc.xml", "0x0000000c", "3-4", "in:26: cpuset is '3-4'"},
           {"hwloc.xml", " 120 10<", "<", "in:37: a matrix over 3 objects has 7 values"},
           {"hwloc.xml", "\"2.0\"", "\"4.0\"", "in:2: hwloc's XML is read up to version 3"},
           {"ibnetdiscover.txt", "Ca\t1 \"H-0000000000000022", "Ca\t1 \"H-23", "in:16: 'H-00"},
           {"ibnetdiscover.txt", "caguid=0x11", "ca=0x11", "in:23: expected a Switch, a Ca or"},
           {"nodes.json", "\"Node\"", "\"Pod\"", "in:4: in this entry of \"items\": 'Pod' is not"},
           {"nodes.json", "\"n3\"", "\"n1\"", "in:22: in this entry of \"items\": 'n1' is listed"},
           {"nodes.json", "\"n3\",", "\"n3\"", "in:26: is not valid JSON"},
           {"graph.json", "null", "7",
            R"(in:12: in this entry of "hosts": "nvlink_domain" cannot)"},
           {"graph.json", "1024", "-1", "\"memory_bytes\" cannot hold '-1'"}}) {
    CHECK_REFUSED(each.message, parse(replaced(sample(each.file), each.from, each.to)));
  }
  CHECK_REFUSED("in:1: is empty", parse("# nothing\n"));
  CHECK_REFUSED("in:2: 'GPU0 GPU1' starts no known format", parse("\nGPU0 GPU1"));
  CHECK_REFUSED("in:1: has a zero byte", parse({"a\0b", 3}));
  CHECK_REFUSED("in:1: this JSON is not from kubectl", parse("{}"));
  CHECK_REFUSED("in:1: describes no host", parse(R"({"items": []})"));
  CHECK_REFUSED("cannot read /no/such: No such file", read_files({"/no/such"}));
}

TEST_CASE("what is over a limit is refused before it is expanded") {
  CHECK(expand_hostlist("n[1-500]x[1-500]").size() == 250'000);
  CHECK_REFUSED("limit of 250000 names", expand_hostlist("a,n[1-500]x[1-500]"));
  CHECK_REFUSED("limit of 250000 names", expand_hostlist("n[0-999999999999999999]"));
  CHECK_REFUSED("limit of 250000 names", expand_hostlist(repeated("[0-9]", 100)));
  CHECK_REFUSED("limit of 255 bytes", expand_hostlist(repeated("[1]", 100'000)));
  CHECK_REFUSED("limit of 64", parse(repeated("<a>", 100'000) + repeated("</a>", 100'000)));
  CHECK_REFUSED("limit of 64", parse(repeated(R"({"a":)", 100'000)));
  CHECK_REFUSED("limit of 64", parse(repeated("- ", 100'000)));
  CHECK_REFUSED("limit of 64", parse(repeated("[", 100'000)));
  CHECK_REFUSED("limit of 4 MiB", parse(repeated("- a\n", (1 << 20) + 1)));
  CHECK_REFUSED("refers to what contains it", parse("- &a [*a]"));

  std::string bomb = "- &a0 [x]\n";
  std::string tower = "SwitchName=s0 Nodes=n\n";
  std::string fan;
  std::string devices;
  for (int i = 1; i < 5000; ++i) {
    if (i < 40) bomb += fmt::format("- &a{0} [*a{1}, *a{1}, *a{1}]\n", i, i - 1);
    tower += fmt::format("SwitchName=s{} Switches=s{}\n", i, i - 1);
    fan += fmt::format("SwitchName=s{} Nodes=n\n", i);
    devices += fmt::format(R"(<gpu id="{}:0:0.0"/>)", i);
  }
  CHECK_REFUSED("aliases expand beyond the limit", parse(bomb));
  CHECK_REFUSED("limit of 16 levels", parse(tower));
  CHECK_REFUSED("limit of 64 switches", parse(fan));
  CHECK_REFUSED("limit of 4096",
                parse(fmt::format("<nvidia_smi_log>{}</nvidia_smi_log>", devices)));

  const scratch_dir dir;
  std::ofstream{dir.path("huge")} << "SwitchName=s";
  std::filesystem::resize_file(dir.path("huge"), std::uintmax_t{1} << 30U);
  CHECK_REFUSED("limit of 512 MiB", read_files({dir.path("huge")}));
}

TEST_CASE("random racks read alike from topology.conf, topology.yaml, Kubernetes and JSON") {
  for (unsigned seed = 0; seed < 100; ++seed) {
    CAPTURE(seed);
    dice roll{std::mt19937{seed}};
    const random_racks racks{roll};
    for (const auto& text : {racks.conf, racks.yaml, racks.nodes, as_json(parse(racks.conf))}) {
      std::map<std::string, location> found;
      for (const auto& host : parse(text).hosts) found[host.name] = host.where;
      CHECK(found == racks.expected);
    }
  }
}

TEST_CASE("random GPUs read alike from hwloc, NCCL and nvidia-smi") {
  for (unsigned seed = 0; seed < 100; ++seed) {
    CAPTURE(seed);
    dice roll{std::mt19937{seed}};
    const random_host host{roll};
    std::vector<gpu> placed;
    std::vector<gpu> unplaced;
    for (const auto& [address, node] : host.node_by_address) {
      placed.push_back({{address, node}});
      unplaced.push_back({{address}});
    }
    CHECK(parse(host.hwloc).hosts[0].gpus == placed);
    CHECK(parse(host.nccl).hosts[0].gpus == placed);
    CHECK(parse(host.smi).hosts[0].gpus == unplaced);
  }
}

TEST_CASE("a file damaged at random is read, or refused with its line") {
  const std::string_view marks = "<>/\"=[]{}-,:#\n\\ 09x&*";
  for (const std::string name : all_samples) {
    const auto whole = sample(name);
    int refused = 0;
    for (unsigned seed = 0; seed < 300; ++seed) {
      CAPTURE(name);
      CAPTURE(seed);
      dice roll{std::mt19937{seed}};
      auto text = whole;
      text.replace(roll.index(text.size()), roll.index(seed % 4 == 0 ? text.size() : 3),
                   roll.index(3), marks[roll.index(marks.size())]);
      try {
        const auto read = parse(text);
        CHECK(parse(as_json(read)) == read);
      } catch (const stint::config_error& problem) {
        const std::string message = problem.what();
        REQUIRE(message.starts_with("in:"));
        CHECK(std::stoi(message.substr(3)) <= std::ranges::count(text, '\n') + 1);
        ++refused;
      }
    }
    CHECK(refused > 0);
    CHECK(refused < 300);
  }
}

TEST_CASE("a part that is not modelled leaves the rest of its file") {
  const auto yaml =
      sample("topology.yaml") +
      "- {topology: loops, ring: {rings: [{ring: r, nodes: 'n[1-2],z1'}]}}\n"
      "- {topology: cube, torus3d: {toruses: [{name: t, dims: {x: 1}, nodes: z2}]}}\n";
  const auto with_rings = parse(yaml);
  CHECK(host_named(with_rings, "n1") == host_named(parse(sample("topology.yaml")), "n1"));
  CHECK(host_named(with_rings, "z2").where.switches.empty());
  CHECK(names_in(parse("SwitchName=s Nodes=a\nRingName=r Nodes=a,b RingSize=2\nTorusName=t "
                       "Dims=1x1x1 Nodes=c")) == names{"a", "b", "c"});
  CHECK_REFUSED("needs Nodes", parse("RingName=r Node=a"));

  test::cabling fabric;
  fabric.plug("n1 mlx5_0", "leaf");
  const auto cable_to = [&](const std::string& peer) {
    return parse(replaced(fabric.text(), "\"leaf\" lid 1\n", "\"leaf\" lid 1\n[9] " + peer + "\n"));
  };
  CHECK(cable_to(R"("H-b9"[1](b9) # "Mellanox Technologies Aggregation Node")")
            .switches.at(0)
            .aggregates == true);
  CHECK(names_in(cable_to(R"("R-c1"[1] # "gateway")")) == names{"n1"});
  CHECK_REFUSED("is the file cut short?", cable_to(R"("H-c1"[1](c1) # "n2 mlx5_0")"));
}

TEST_CASE("another form of a tool's output is refused with the command to use") {
  for (const auto& [text, command] : std::vector<std::pair<const char*, const char*>>{
           {"apiVersion: v1\nitems: []", "use kubectl get nodes -o json"},
           {"NAME   STATUS   ROLES\nn1   Ready   <none>", "use kubectl get nodes -o json"},
           {"\n==============NVSMI LOG==============\n", "use nvidia-smi -q -x"},
           {"Mon Jan  4 10:00:00 2027\n+---+\n| NVIDIA-SMI 580.10 |", "use nvidia-smi -q -x"},
           {"\tGPU0\tGPU1\tCPU Affinity\nGPU0\t X \tNV18", "use nvidia-smi -q -x"},
           {"Machine (503GB total)\n  Package L#0", "use lstopo --of xml"},
           {"CA    11  1 0x0000000000000101 4x NDR - SW 1", "use ibnetdiscover, without -p"},
           {"NodeName=n1 Arch=aarch64", "use scontrol show topology"}}) {
    CHECK_REFUSED(command, parse(text));
  }
}

TEST_SUITE_END();
