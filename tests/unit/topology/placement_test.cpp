#include <stint/topology/traffic.hpp>

#include "placement_support.hpp"

using namespace test::placing;

TEST_SUITE_BEGIN("placement");

TEST_CASE("hosts without domain information are not one domain") {
  slots_t slots;
  for (const char* name : {"a", "b", "c"}) add_host(slots, name, {});
  CHECK(capacity(slots, 3) == 9);
  CHECK(capacity(slots, 8) == 0);
  CHECK_FAILS(config_error, "3 of 4 slots", confinement(slots, tensor(8)));
  CHECK(hosts_of(slots, place(slots, tensor(3)).ranks) == "a a a b b b c c c");
}

TEST_CASE("rank order comes from the topology, though the scheduler orders hosts by name") {
  const auto slots = racks({3, 3}, 1);
  CHECK(hosts_of(slots, place(slots, {}).ranks) == "n0 n2 n4 n1 n3 n5");

  slots_t tree;
  add_host(tree, "n1", {"", {"spine1", "leaf1"}}, 1);
  add_host(tree, "n2", {"", {"spine2", "leaf2"}}, 1);
  add_host(tree, "n3", {}, 1);
  add_host(tree, "n4", {"", {"spine1", "leaf3"}}, 1);
  add_host(tree, "n10", {"", {"spine1", "leaf1"}}, 1);
  CHECK(hosts_of(tree, place(tree, {}).ranks) == "n1 n10 n4 n2 n3");
}

TEST_CASE("names are in natural order") {
  const std::vector<std::string> names{
      "", "n", "n02", "n2", "n2a", "n10", "n10-9", "n10-10", "n99999999999999999999", "na"};
  for (std::size_t i = 0; i < names.size(); ++i) {
    for (std::size_t j = i + 1; j < names.size(); ++j) {
      CHECK(tree_order({{names[i]}, {names[j]}}) == std::vector{0, 1});
      CHECK(tree_order({{names[j]}, {names[i]}}) == std::vector{1, 0});
    }
  }
}

TEST_CASE("confining an axis confines those inside it, and a mistaken axis is refused") {
  const request wanted{.axes = {{"data"}, {"pipeline", 3}, {"tensor", 4}}};
  CHECK(least_confinement(wanted, "none") == 1);
  CHECK(least_confinement(wanted, "") == 4);
  CHECK(least_confinement(wanted, "pipeline") == 12);
  CHECK_THROWS_AS(least_confinement(wanted, "data"), config_error);
  const request huge{.axes = {{"data"}, {"pipeline", 1 << 20}, {"tensor", 1 << 20}}};
  CHECK_THROWS_AS(least_confinement(huge, "pipeline"), config_error);
}

TEST_CASE("inner axes are confined while the ranks fit, and the innermost or not at all") {
  const auto slots = racks({18, 17});
  request wanted{.axes = {{"data"}, {"pipeline", 4}, {"tensor", 4}}};
  CHECK(confinement(slots, wanted) == 16);
  const request large{.axes = {{"data"}, {"pipeline", 8}, {"tensor", 8}}};
  CHECK(confinement(racks({18, 18, 18, 18}), large) == 64);
  CHECK(confinement(racks({18, 15, 15, 15}), large) == 8);
  wanted.axes[1].size = 5;
  wanted.ranks = 140;
  CHECK(confinement(slots, wanted) == 4);
  CHECK(confinement(slots, {.axes = {{"tensor", 4}, {"data"}}}) == 1);
  CHECK(confinement(slots, {.axes = {{"data", 2}, {"expert", 8}, {"tensor", 4}}}) == 32);
  CHECK(confinement(slots, {.axes = {{"data", 140}}}) == 1);
  CHECK(confinement(slots, {.axes = tensor(4).axes, .overlays = {{{"shard"}, {"expert", 6}}}}) ==
        12);
  CHECK_FAILS(config_error,
              "144 ranks, each run of 8 in one NVLink domain, but there are 140 slots and only 136",
              confinement(slots, tensor(8, 144)));
  CHECK_FAILS(config_error, "1 of 72 slots, 1 of 68 slots", confinement(slots, tensor(128)));
}

TEST_CASE("a bad request is refused") {
  auto slots = racks({2});
  CHECK_FAILS(config_error, "there are 0 slots", place({}, {}));
  CHECK_FAILS(config_error, "6 ranks do not fill", place(slots, tensor(4, 6)));
  CHECK_FAILS(config_error, "whole number of runs", place(slots, {.ranks = 6, .confined = 4}));
  CHECK_FAILS(config_error, "runs of 0", place(slots, {.confined = 0}));
  CHECK_FAILS(config_error, "negative", place(slots, {.ranks = -1}));
  CHECK_FAILS(config_error, "beside 5 spares", place(slots, {.ranks = 4, .spares = 5}));
  CHECK_FAILS(config_error, "more ranks", place(slots, {.axes = {{"a", 100000}, {"b", 100000}}}));
  slots[0].previous_rank = slots[1].previous_rank = 2;
  CHECK_FAILS(config_error, "previous size is 2", place(slots, {.previous_size = 2}));
  CHECK_FAILS(config_error, "two slots had rank 2", place(slots, {.previous_size = 3}));
}

TEST_CASE("uneven racks waste only what no group can use") {
  const auto slots = racks({17, 18, 15});
  const auto placed = place(slots, tensor(8));
  CHECK(by_domain(slots, placed.ranks) == counts{{"r0", 64}, {"r1", 72}, {"r2", 56}});
  CHECK(by_domain(slots, place(slots, tensor(8, 72)).ranks) == counts{{"r1", 72}});
}

TEST_CASE("a smaller switch is chosen if its racks are fuller") {
  slots_t slots;
  for (int host = 0; host < 6; ++host)
    add_host(slots, numbered("a", host), {numbered("r", host / 2), {"large"}});
  for (int host = 0; host < 4; ++host) add_host(slots, numbered("b", host), {"full", {"small"}});
  CHECK(by_domain(slots, place(slots, tensor(4, 16)).ranks) == counts{{"full", 16}});
}

TEST_CASE("among very many hosts the fewest racks, or leaves, are still chosen") {
  dice roll{1};
  auto slots = nvl72_cluster(roll, 18'000, false);
  CHECK(by_domain(slots, place(slots, tensor(8, 7208)).ranks).size() == 101);
  for (auto& each : slots) each.where.nvlink_domain.clear();
  const auto ranks = place(slots, {.ranks = 2881}).ranks;
  std::set<std::string> leaves;
  for (const int each : ranks) leaves.insert(slots[each].where.switches.back());
  CHECK(ranks.size() == 2881);
  CHECK(leaves.size() == 11);
}

TEST_CASE("spares are whole hosts, spread over the domains in use") {
  const auto slots = racks({18, 18, 18, 18});
  const counts even{{"r0", 8}, {"r1", 8}, {"r2", 8}, {"r3", 8}};
  for (const auto& axes :
       {request{}.axes, tensor(4).axes, {{"pipeline", 2}, {"data"}, {"tensor", 2}}}) {
    const auto spares = place(slots, {.axes = axes, .ranks = 256}).spares;
    CHECK(by_domain(slots, spares) == even);
    std::set<std::string> hosts;
    for (const int each : spares) hosts.insert(slots[each].host);
    CHECK(hosts.size() == 8);
  }
  auto wanted = tensor(4, 216);
  CHECK(by_domain(slots, place(slots, wanted).spares) == counts{{"r3", 72}});
  wanted.spares = 8;
  CHECK(by_domain(slots, place(slots, wanted).spares) ==
        counts{{"r0", 16}, {"r1", 16}, {"r2", 20}, {"r3", 20}});
}

TEST_CASE("peers on outer axes share a rail, also where a host lacks a GPU") {
  auto slots = racks({2, 2}, 8);
  slots.erase(slots.begin() + 1);
  for (int rank = 0; const int each : place(slots, tensor(4)).ranks)
    CHECK(slots[each].index % 4 == rank++ % 4);
}

TEST_CASE("a domain may span leaves, and a host may not know its own") {
  slots_t slots;
  add_host(slots, "a", {"r1", {"spine", "leaf1"}}, 1);
  add_host(slots, "b", {"r2", {"other", "leaf3"}}, 1);
  add_host(slots, "c", {"r1", {"spine", "leaf2"}}, 1);
  add_host(slots, "d", {"r1", {}}, 1);
  add_host(slots, "e", {"r3", {"spine", "leaf2"}}, 1);
  CHECK(hosts_of(slots, place(slots, tensor(3)).ranks) == "a c d");
  CHECK(hosts_of(slots, place(slots, {.ranks = 4}).spares) == "b");
}

TEST_CASE("groups that share a host have their ranks there at the same coordinate") {
  slots_t slots;
  add_host(slots, "a", {"r0"}, 3);
  add_host(slots, "b", {"r0"}, 2);
  add_host(slots, "c", {"r0"}, 3);
  CHECK(hosts_of(slots, place(slots, tensor(4)).ranks) == "a a a b c c c b");
}

TEST_CASE("stages that span domains meet on the host that they share, and keep to rails") {
  slots_t slots;
  for (const char* name : {"a", "b", "c"}) add_host(slots, name, {});
  const request wanted{.axes = {{"pipeline", 2}, {"data"}}};
  const auto ranks = place(slots, wanted).ranks;
  CHECK(hosts_of(slots, ranks) == "a a a a b b c c c c b b");
  CHECK(traffic_model{slots, wanted, 12}.predict(ranks)[1].off_rail == 0);
}

TEST_CASE("a host counts below its own switch, though its domain spans several") {
  slots_t slots;
  add_host(slots, "a", {"r1", {"leaf2"}}, 2);
  add_host(slots, "b", {"r0", {"leaf2"}}, 1);
  add_host(slots, "c", {"r0", {"leaf1"}}, 1);
  CHECK(hosts_of(slots, place(slots, {.ranks = 3}).spares) == "c");
}

TEST_CASE("a small job, too, trades traffic for the spares that it asks for") {
  const auto slots = racks({2, 2}, 2);
  auto wanted = tensor(2, 4);
  CHECK(by_domain(slots, place(slots, wanted).spares) == counts{{"r1", 4}});
  wanted.spares = 2;
  CHECK(by_domain(slots, place(slots, wanted).spares) == counts{{"r0", 2}, {"r1", 2}});
}

TEST_CASE("traffic counts each hop of each ring at the lowest level that joins its ends") {
  slots_t slots;
  add_host(slots, "a", {"r1", {"spine", "leaf1"}}, 2);
  add_host(slots, "b", {"r1", {"spine", "leaf2"}}, 2);
  add_host(slots, "c", {"", {"spine", "leaf2"}}, 2);
  add_host(slots, "d", {}, 2);
  const traffic_model model{slots, tensor(2), 8};
  const auto sent = model.predict({0, 1, 2, 3, 4, 5, 7, 6});
  CHECK(sent[0].by_level == std::vector<double>{0, 3, 3, 0, 6});
  CHECK(sent[0].off_rail == 6);
  CHECK(sent[1].by_level == std::vector<double>{8, 0, 0, 0, 0});
  CHECK(model.level_name(model.level_between(0, 4)) == "tier2");
}
