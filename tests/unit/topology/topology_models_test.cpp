#include "topology_files_support.hpp"

using namespace stint::topology;

TEST_SUITE_BEGIN("topology_models");

TEST_CASE("a model has racks of 18 hosts with 4 GPUs") {
  const auto whole = read_files({"gb300-nvl72:10"});
  CHECK(whole == gb300_nvl72(10));
  CHECK(whole.hosts.size() == 180);
  CHECK(whole.hosts[18].where == location{"gb300-r02", {"gb300-spine", "gb300-r02-rail[0-3]"}});
  CHECK(whole.hosts[18].gpus.at(3).model == "NVIDIA GB300");
  CHECK(read_files({"gb200-nvl72"}) == gb200_nvl72());
  CHECK(read_files({"gb200-nvl72:2", "gb300-nvl72"}).hosts.size() == 54);
  CHECK_REFUSED("from 1 to 13888 racks, not 0", read_files({"gb200-nvl72:0"}));
  CHECK_REFUSED("'many' is not a number of racks", read_files({"gb200-nvl72:many"}));
}

TEST_CASE("the tree of a thousand racks fits on a screen, and shows the odd one") {
  auto whole = gb200_nvl72(1000);
  whole.hosts.erase(whole.hosts.begin() + 40);
  const auto tree = as_tree(whole);
  CHECK(std::ranges::count(tree, '\n') < 25);
  CHECK(tree.c_str() == doctest::Contains{"998 more like it"});
  CHECK(tree.c_str() == doctest::Contains{"17 hosts, gb200-r0003-t[01-04,06-18]"});
}

TEST_SUITE_END();
