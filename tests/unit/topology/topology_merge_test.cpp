#include "topology_files_support.hpp"

using namespace stint::topology;
using namespace test;

namespace {

class folder {
 public:
  std::string file(const std::string& name, const std::string& text) const {
    std::filesystem::create_directories(std::filesystem::path{dir_.path(name)}.parent_path());
    std::ofstream{dir_.path(name)} << text;
    return dir_.path(name);
  }

 private:
  scratch_dir dir_;
};

constexpr const char* smi = STINT_SAMPLES "/smi.xml";
constexpr const char* blocks = STINT_SAMPLES "/block.conf";

/// Another machine's, in the rack whose UUID starts with `rack`.
std::string other_smi(const std::string& rack) {
  return replaced(replaced(sample("smi.xml"), "aaaaaaaa", "bbbbbbbb"), "11111111", rack);
}

std::string as_of(const std::string& hosts, const std::string& path) {
  return fmt::format("{}={}", hosts, path);
}

struct fat_tree {
  int pods, units, hosts, rails, spines;

  /// Each rail of a pod has its own spines, and cores join the pods.
  cabling wired() const {
    cabling fabric;
    for (int line = 0; line < pods * rails; ++line) {
      const int pod = line / rails;
      const int rail = line % rails;
      const auto spine = [&](int i) { return fmt::format("p{}-spine{}", pod, rail * spines + i); };
      for (int unit = 0; unit < units; ++unit) {
        const auto leaf = fmt::format("p{}u{}-leaf{}", pod, unit, rail);
        for (int i = 0; i < spines; ++i) fabric.cable(leaf, spine(i));
        for (int i = 0; i < hosts; ++i) {
          fabric.plug(fmt::format("p{}u{}-n{} mlx5_{}", pod, unit, i, rail), leaf);
        }
      }
      for (int i = 0; i < spines; ++i) fabric.cable(spine(i), fmt::format("core{}", i));
    }
    return fabric;
  }
};

}  // namespace

TEST_SUITE_BEGIN("topology_merge");

TEST_CASE("three tools' views of one machine become one host") {
  const auto whole = read_files({smi, sample_path("nccl.xml"), sample_path("hwloc.xml")});
  REQUIRE(names_in(whole) == names{"n1.example.com"});
  const auto& host = whole.hosts[0];
  REQUIRE(host.gpus.size() == 2);
  CHECK(host.gpus[0].aliases == names{"nvml0"});
  CHECK(host.gpus[0].compute_capability == 103);
  CHECK(host.gpus[0].module == 2);
  CHECK(host.nics.size() == 2);
  CHECK(host.nics[0].gbit_per_s == 400);
  CHECK(host.where.nvlink_domain.ends_with(".32766"));
  CHECK(host.unknowns.empty());
  CHECK(names_in(read_files({smi, sample_path("nccl.xml")})) == names{"smi"});
}

TEST_CASE("a driver's name for a GPU replaces that of the PCI database") {
  const folder dir;
  const auto hwloc = dir.file("a", replaced(sample("hwloc.xml"), R"(a1"/>)", R"(a1">
      <info name="PCIDevice" value="GB110 [GB300]"/></object>)"));
  CHECK(read_files({hwloc}).hosts[0].gpus.at(1).model == "GB110 [GB300]");
  CHECK(read_files({hwloc, smi}).hosts[0].gpus.at(1).model == "NVIDIA GB300");
}

TEST_CASE("the order of the files makes no difference") {
  names paths;
  for (const char* name : {"smi.xml", "nccl.xml", "hwloc.xml", "tree.conf", "scontrol.txt",
                           "block.conf", "topology.yaml", "nodes.json", "ibnetdiscover.txt"}) {
    paths.push_back(sample_path(name));
  }
  const auto whole = read_files(paths);
  CHECK(names_in(whole) == names{"n1", "n2", "n3", "n4"});
  CHECK(whole.hosts[0].where == location{"rack1", {"spine", "leaf1"}});
  CHECK(whole.hosts[0].tray == 3);
  CHECK(whole.hosts[0].nics.at(1).name == "mlx5_1");
  CHECK(whole.hosts[0].nics.at(1).leaf_switch == "rail2");
  for (unsigned seed = 0; seed < 5; ++seed) {
    std::ranges::shuffle(paths, std::mt19937{seed});
    CHECK(read_files(paths) == whole);
  }
}

TEST_CASE("separate racks that both report clique 32766 are two domains") {
  const folder dir;
  const auto apart = read_files({smi, dir.file("far.xml", other_smi("99999999"))});
  REQUIRE(names_in(apart) == names{"far", "smi"});
  CHECK(apart.hosts[0].gpus[0].fabric->clique == apart.hosts[1].gpus[0].fabric->clique);
  CHECK(apart.hosts[0].where.nvlink_domain != apart.hosts[1].where.nvlink_domain);

  const auto together = read_files({smi, dir.file("near.xml", other_smi("11111111"))});
  CHECK(together.hosts.at(0).where.nvlink_domain == together.hosts.at(1).where.nvlink_domain);
  CHECK(read_files({smi, dir.file("copy.xml", sample("smi.xml"))}).hosts.size() == 1);
  CHECK(names_in(read_files({smi, dir.file("smi.xml", other_smi("11111111"))}))
            .at(0)
            .ends_with("/smi.xml"));
}

TEST_CASE("a file that names no host gives its make, but not its identity, to many") {
  const auto whole = read_files({blocks, smi});
  REQUIRE(whole.hosts.size() == 4);
  for (const auto& host : whole.hosts) {
    CHECK(host.gpus.at(1).model == "NVIDIA GB300");
    CHECK(host.gpus.at(1).uuid.empty());
    CHECK(!host.gpus.at(1).fabric);
    CHECK(!host.tray);
    CHECK(host.unknowns.at(0).c_str() == doctest::Contains{"smi.xml, which names no host"});
  }
  CHECK(whole.hosts[3].where.nvlink_domain == "rack2");
  CHECK(read_files({sample_path("tree.conf"), smi}).hosts[0].where.nvlink_domain.empty());

  const folder dir;
  const auto other = dir.file("other.xml", other_smi("99999999"));
  CHECK_REFUSED("either could describe n1; say whose", read_files({blocks, smi, other}));
  CHECK(read_files({sample_path("hwloc.xml"), other}).hosts.size() == 2);
}

TEST_CASE("HOST=FILE, or a file's path, says whose it is") {
  const folder dir;
  const auto text = sample("smi.xml");
  for (const auto& argument : {as_of("n3", smi), dir.file("n3.xml", text),
                               dir.file("n3.smi.xml", text), dir.file("n3/smi.xml", text)}) {
    const auto whole = read_files({blocks, argument});
    CHECK(whole.hosts.at(2).tray == 3);
    CHECK(whole.hosts.at(3).gpus.empty());
  }
  const auto many = read_files({as_of("x[1-3]", smi)});
  CHECK(names_in(many) == names{"x1", "x2", "x3"});
  CHECK(many.hosts[2].gpus.at(0).uuid.empty());
  CHECK(many.hosts[2].where.nvlink_domain.ends_with(".32766"));
  CHECK(read_files({blocks, as_of("n[1-4]", smi)}).hosts[3].where.nvlink_domain == "rack2");
  CHECK(names_in(read_files({as_of("y", sample_path("hwloc.xml"))})) == names{"y"});
  CHECK(names_in(read_files({dir.file("a=b.xml", text)})) == names{"a=b"});
  CHECK_REFUSED("a file of one host", read_files({as_of("n1", blocks)}));
}

TEST_CASE("a short name is its full name, unless that is ambiguous") {
  const folder dir;
  const auto hwloc = sample_path("hwloc.xml");
  const auto with = [&](const char* hosts, const std::string& path) {
    return names_in(read_files({dir.file("a", fmt::format("BlockName=b Nodes={}", hosts)), path}));
  };
  CHECK(with("N1", hwloc) == names{"N1"});
  CHECK(with("n1.example.org", hwloc) == names{"n1.example.com", "n1.example.org"});
  CHECK(with("10.0.0.1,10.0.0.2", as_of("10", smi)).size() == 3);
  CHECK_REFUSED("name it in full", with("n1.east,n1.west", as_of("n1", smi)));
}

TEST_CASE("a block and a fabric's UUID are two names of one domain") {
  const folder dir;
  const auto extra = as_of("n9", dir.file("extra.xml", other_smi("11111111")));
  CHECK(read_files({blocks, as_of("n1", smi), extra}).hosts.at(4).where.nvlink_domain == "rack1");
}

TEST_CASE("a contradiction names both files") {
  const folder dir;
  const auto check = [&](const names& paths, const names& words) {
    for (const auto& each : words) CHECK_REFUSED(each.c_str(), read_files(paths));
  };
  const auto changed = [&](const char* name, const char* from, const char* to) {
    return dir.file(fmt::format("second-{}", name), replaced(sample(name), from, to));
  };
  check({blocks, changed("block.conf", "rack2", "rack9")},
        {"/block.conf", "second-block.conf", "the NVLink domain of n3", "rack2", "rack9"});
  check({sample_path("tree.conf"), changed("tree.conf", "n[1-2]", "n[1-3]")},
        {"/tree.conf", "second-tree.conf", "the switches of n3"});
  check({sample_path("tree.conf"), changed("tree.conf", "leaf[1-2]", "leaf1")},
        {"/tree.conf", "second-tree.conf", "the switches below spine"});
  check({blocks, sample_path("hwloc.xml"), as_of("n1", changed("smi.xml", "GB300", "GB200"))},
        {"hwloc.xml", "second-smi.xml", "the model of GPU 0008:0a:00.0 of n1", "NVIDIA GB200"});
  check({sample_path("hwloc.xml"), changed("nodes.json", "gpu\": \"2", "gpu\": \"8")},
        {"hwloc.xml", "second-nodes.json", "the number of GPUs of n1"});
  check({blocks, as_of("n1", smi), as_of("n2", dir.file("far.xml", other_smi("99999999")))},
        {"smi.xml has n1", "far.xml has n2", "block.conf"});
  check({blocks, as_of("n1", smi), as_of("n3", dir.file("near.xml", other_smi("11111111")))},
        {"block.conf has n3 in NVLink domain rack2", "has n1 in rack1", "near.xml"});
}

TEST_CASE("a port's GUID ties the fabric to a host's own files") {
  const folder dir;
  const auto fabric = sample("ibnetdiscover.txt");
  const auto unnamed = dir.file("x", replaced(replaced(fabric, "n1 HCA-1", ""), "n1 HCA-2", ""));
  const auto whole = read_files({unnamed, sample_path("hwloc.xml")});
  CHECK(whole.stray_nics.empty());
  CHECK(whole.hosts.at(0).where.switches == names{"core", "rail[1-2]"});

  const auto unpaired = read_files({sample_path("ibnetdiscover.txt"), sample_path("nccl.xml")});
  CHECK(unpaired.hosts[0].nics.size() == 2);
  CHECK(unpaired.hosts[0].unknowns.back().starts_with("no GUID or name pairs"));
  CHECK(unpaired.hosts[1].nics.at(0).pci.numa_node == 0);
  CHECK(unpaired.hosts[1].nics.at(0).leaf_switch == "rail1");
}

TEST_CASE("a Slurm tree may be uneven, have several roots, or be cyclic") {
  const auto path_in = [](const std::string& more, const char* host) {
    const auto whole = parse("SwitchName=a Nodes=x\nSwitchName=b Nodes=y\n" + more);
    return host_named(whole, host).where.switches;
  };
  const std::string uneven = "SwitchName=mid Switches=b\nSwitchName=top Switches=a,mid";
  CHECK(path_in(uneven, "x") == names{"top", "a"});
  CHECK(path_in(uneven, "y") == names{"top", "mid", "b"});
  CHECK(path_in("", "x") == names{"a"});
  CHECK(path_in("SwitchName=t1 Switches=a,b\nSwitchName=t2 Switches=a,b", "y") ==
        names{"t[1-2]", "b"});
  CHECK(path_in("SwitchName=m1 Switches=a,top\nSwitchName=m2 Switches=b,top\n"
                "SwitchName=top Switches=m[1-2]",
                "y") == names{"top", "m2", "b"});
  CHECK(path_in("SwitchName=m1 Switches=a,m1,m2\nSwitchName=m2 Switches=b,m1", "y") ==
        names{"m[1-2]", "m2", "b"});
}

TEST_CASE("a stray cable, an empty leaf and a host on a spine leave a fat tree as it is") {
  auto fabric = fat_tree{2, 2, 6, 2, 2}.wired();
  const auto before = parse(fabric.text());
  CHECK(before.hosts[0].where.switches == names{"core[0-1]", "p0-spine[0-3]", "p0u0-leaf[0-1]"});
  fabric.plug("p0u0-n0 mlx5_9", "p1u1-leaf0");
  fabric.plug("manager mlx5_0", "p0-spine0");
  fabric.cable("spare", "p1-spine0");
  const auto after = parse(fabric.text());
  for (const auto& host : before.hosts) {
    const auto& path = host_named(after, host.name).where.switches;
    REQUIRE(path.size() == 3);
    CHECK(path[0] == after.hosts[0].where.switches.at(0));
    CHECK(path[1] == host.where.switches[1]);
    CHECK(path[2] == host.where.switches[2]);
  }
  CHECK(host_named(after, "manager").where.switches.back() == "p0-spine[0-3]");
}

TEST_CASE("in a random rail-optimised fat tree, hosts share a name just where they share a place") {
  for (unsigned seed = 0; seed < 50; ++seed) {
    CAPTURE(seed);
    std::mt19937 engine{seed};
    const auto up_to = [&](unsigned most) { return static_cast<int>(1 + engine() % most); };
    const fat_tree shape{1 + up_to(2), up_to(3), up_to(4), up_to(4), up_to(3)};
    const auto whole = parse(shape.wired().text(seed));
    CHECK(whole == parse(shape.wired().text(seed + 1)));
    REQUIRE(std::ssize(whole.hosts) == shape.pods * shape.units * shape.hosts);
    for (const auto& a : whole.hosts) {
      CHECK(a.nics.back().leaf_switch == fmt::format("{:.4}-leaf{}", a.name, shape.rails - 1));
      for (const auto& b : whole.hosts) {
        // Names start with two characters for the pod, and two for the unit.
        for (std::size_t level = 0; level < 3; ++level) {
          CHECK((a.where.switches.at(level) == b.where.switches.at(level)) ==
                a.name.starts_with(b.name.substr(0, 2 * level)));
        }
      }
    }
  }
}

TEST_SUITE_END();
