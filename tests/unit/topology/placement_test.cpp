#include <algorithm>
#include <map>
#include <set>
#include <string>
#include <vector>

#include <stint/topology/placement.hpp>
#include <stint/topology/traffic.hpp>

#include "../../../bench/placement/clusters.hpp"
#include "../../../bench/placement/exhaustive.hpp"
#include "support.hpp"

using namespace stint::topology;
using clusters::dice;
using clusters::numbered;
using stint::config_error;

namespace {

using slots_t = std::vector<slot>;
using counts = std::map<std::string, int>;

void add_host(slots_t& slots, const std::string& name, const location& where, int gpus = 4) {
  for (int index = 0; index < gpus; ++index) slots.push_back({name, where, index});
}

/// Racks r0, r1 and so on with so many trays. The names of their hosts are interleaved.
slots_t racks(const std::vector<int>& trays, int gpus = 4) {
  slots_t slots;
  for (int tray = 0; tray < std::ranges::max(trays); ++tray) {
    for (int rack = 0; rack < std::ssize(trays); ++rack) {
      if (tray >= trays[rack]) continue;
      add_host(slots, numbered("n", static_cast<int>(slots.size()) / gpus), {numbered("r", rack)},
               gpus);
    }
  }
  return slots;
}

request tensor(int size, int ranks = 0) {
  return {.axes = {{"data"}, {"tensor", size}}, .ranks = ranks, .confined = size};
}

counts by_domain(const slots_t& slots, const std::vector<int>& chosen) {
  counts found;
  for (const int each : chosen) ++found[slots[each].where.nvlink_domain];
  return found;
}

std::string hosts_of(const slots_t& slots, const std::vector<int>& chosen) {
  std::string names;
  for (const int each : chosen) (names += names.empty() ? "" : " ") += slots[each].host;
  return names;
}

std::string domain_of(const slot& each) {
  return each.where.nvlink_domain.empty() ? each.host : each.where.nvlink_domain;
}

/// Notes the placement in the slots and the request, and loses the slots of some ranks.
void lose(slots_t& slots, request& wanted, const std::set<int>& ranks) {
  const auto before = place(slots, wanted).ranks;
  for (int rank = 0; const int each : before) slots[each].previous_rank = rank++;
  wanted.previous_size = static_cast<int>(before.size());
  std::erase_if(slots,
                [&](const slot& each) { return ranks.contains(each.previous_rank.value_or(-1)); });
}

/// On one host, with a letter for each process: members, a space, then spares.
std::string seat_letters(const std::string& before, const std::string& present, int size,
                         const std::vector<stint::axis>& axes = {{"data"}}) {
  slots_t slots(present.size());
  for (int at = 0; const char letter : present) {
    if (before.find(letter) != std::string::npos) slots[at].previous_rank = before.find(letter);
    ++at;
  }
  const auto placed =
      place(slots, {.axes = axes, .ranks = size, .previous_size = static_cast<int>(before.size())});
  std::string letters;
  for (const int each : placed.ranks) letters += present[each];
  letters += ' ';
  for (const int each : placed.spares) letters += present[each];
  return letters;
}

std::vector<request> meshes() {
  return {{},
          tensor(2),
          tensor(6),
          {.axes = {{"data"}, {"tensor", 4}}},
          {.axes = {{"pipeline", 3}, {"data"}}, .spares = 3},
          {.axes = {{"pipeline", 2}, {"data"}, {"tensor", 2}}, .confined = 2, .spares = 4},
          {.axes = {{"data"}, {"pipeline", 3}, {"tensor", 2}}, .confined = 2},
          {.axes = {{"data"}, {"pipeline", 2}, {"tensor", 2}}, .confined = 4},
          {.axes = {{"pipeline", 2}, {"tensor", 4}}, .confined = 4},
          {.axes = tensor(2).axes, .overlays = {{{"shard"}, {"expert", 3}}}, .confined = 6},
          {.axes = {{"pipeline", 2}, {"data"}},
           .overlays = {{{"shard"}, {"expert", 4}}},
           .confined = 4}};
}

bool fits(const slots_t& slots, const request& wanted) {
  return test::message_of<config_error>([&] { world_size(slots, wanted); }) == "nothing was thrown";
}

/// Each slot occurs once, runs are confined, and the order of the slots does not matter.
placement place_by_the_rules(dice& roll, const slots_t& slots, const request& wanted) {
  auto placed = place(slots, wanted);
  std::multiset<int> all(placed.ranks.begin(), placed.ranks.end());
  all.insert(placed.spares.begin(), placed.spares.end());
  REQUIRE(all.size() == slots.size());
  for (int each = 0; each < std::ssize(slots); ++each) REQUIRE(all.count(each) == 1);
  CHECK(std::ssize(placed.spares) >= wanted.spares);

  auto shuffled = slots;
  roll.shuffle(shuffled);
  const auto again = place(shuffled, wanted).ranks;
  REQUIRE(again.size() == placed.ranks.size());
  for (int rank = 0; const int each : placed.ranks) {
    CHECK(domain_of(slots[each]) == domain_of(slots[placed.ranks[rank - rank % wanted.confined]]));
    CHECK(shuffled[again[rank]].host == slots[each].host);
    CHECK(shuffled[again[rank++]].index == slots[each].index);
  }
  return placed;
}

}  // namespace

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

TEST_CASE("a shrinking world keeps the replica that gains most from the room of the other") {
  slots_t slots;
  for (const int rank : {0, 1, 4, 5, 6}) slots.push_back({numbered("n", rank), {"r0"}, 0, rank});
  const request wanted{
      .axes = {{"data"}, {"pipeline", 2}, {"tensor", 2}}, .confined = 2, .previous_size = 8};
  const auto placed = place(slots, wanted);
  CHECK(hosts_of(slots, placed.ranks) == "n4 n5 n6 n0");
  CHECK(moved_ranks(slots, wanted, placed) == std::vector{3});
}

TEST_CASE("without topology a spare takes the lost coordinates, or the broken replica is dropped") {
  const auto pairs = tensor(2).axes;
  CHECK(seat_letters("abcd", "bxcdy", 4) == "xbcd y");
  CHECK(seat_letters("abcdef", "acdefx", 6, pairs) == "axcdef ");
  CHECK(seat_letters("", "xyz", 2) == "xy z");
  CHECK(seat_letters("ab", "xbya", 4) == "abxy ");
  CHECK(seat_letters("abcd", "acd", 3) == "adc ");
  CHECK(seat_letters("abcd", "acd", 2, pairs) == "cd a");
  CHECK(seat_letters("abcdef", "acdef", 4, pairs) == "efcd a");
  CHECK(seat_letters("abcdef", "bcef", 4, pairs) == "cbef ");
  CHECK(seat_letters("abcdef", "xbcef", 4, pairs) == "cbef x");
  CHECK(seat_letters("abcdef", "bcdef", 4, {{"pipeline", 2}, {"data"}}) == "cbfe d");
}

TEST_CASE("a spare joins a group from its own domain, on the lost rail") {
  auto slots = racks({3, 3});
  auto wanted = tensor(4, 16);
  lose(slots, wanted, {10});
  const auto placed = place(slots, wanted);
  CHECK(moved_ranks(slots, wanted, placed) == std::vector{10});
  CHECK(slots[placed.ranks[10]].where.nvlink_domain == "r1");
  CHECK(slots[placed.ranks[10]].index == 2);
}

TEST_CASE("spares of another domain replace a whole group or nobody") {
  auto slots = racks({4, 2});
  auto wanted = tensor(8, 16);
  lose(slots, wanted, {3});
  const auto placed = place(slots, wanted);
  CHECK(moved_ranks(slots, wanted, placed) == std::vector{0, 1, 2, 3, 4, 5, 6, 7});
  CHECK(by_domain(slots, placed.ranks) == counts{{"r0", 8}, {"r1", 8}});

  std::erase_if(slots, [](const slot& each) { return each.host == "n1"; });
  CHECK_FAILS(config_error, "only 8 of them", place(slots, wanted));
}

TEST_CASE("a lost host is replaced by one host, though a nearer one has slots to spare") {
  slots_t slots;
  for (const char* name : {"a", "b"}) add_host(slots, name, {"", {"near"}}, 6);
  add_host(slots, "c", {"", {"far"}});
  request wanted{.axes = tensor(4).axes, .ranks = 8};
  lose(slots, wanted, {4, 5, 6, 7});
  CHECK(hosts_of(slots, place(slots, wanted).ranks) == "a a a a c c c c");
}

TEST_CASE("every placement keeps the rules, before and after faults") {
  int placements = 0;
  for (unsigned seed = 0; seed < 600; ++seed) {
    CAPTURE(seed);
    dice roll{seed};
    auto slots = random_cluster(roll, {roll.between(8, 80), {1, 2, 3, 4, 4, 8}, true});
    auto wanted = roll.one_of(meshes());
    for (int round = 0; round < 3 && fits(slots, wanted); ++round, ++placements) {
      const auto ranks = place_by_the_rules(roll, slots, wanted).ranks;
      wanted.previous_size = static_cast<int>(ranks.size());
      const auto unharmed = after_faults(roll, slots, ranks, 0);
      const auto again = place(unharmed, wanted);
      CHECK(again.ranks == ranks);
      CHECK(moved_ranks(unharmed, wanted, again).empty());
      slots = after_faults(roll, slots, ranks, roll.between(1, 4));
      if (roll.one_in(3)) add_host(slots, numbered("new", round), {"d0"}, 8);
    }
  }
  CHECK(placements > 1000);
}

TEST_CASE("no assignment has less traffic, or after a fault fewer moves") {
  for (unsigned seed = 0; seed < 150; ++seed) {
    CAPTURE(seed);
    dice roll{seed};
    const auto slots = random_cluster(roll, {14, {2, 4}});
    auto wanted = tensor(roll.between(1, 2), 2 * roll.between(2, 3));
    const auto ranks = place(slots, wanted).ranks;
    CHECK(exhaustive::least_traffic{slots, wanted}.is_reached_by(ranks));

    const auto left = after_faults(roll, slots, ranks, 2);
    wanted.previous_size = wanted.ranks;
    wanted.ranks = std::min(wanted.ranks, capacity(left, 2));
    if (wanted.ranks > 0)
      CHECK(exhaustive::fewest_moves{left, wanted}.is_reached_by(place(left, wanted).ranks));
  }
}

TEST_CASE("a small job has the least traffic on uneven hosts, and keeps the rules") {
  int placements = 0;
  for (unsigned seed = 0; seed < 400; ++seed) {
    CAPTURE(seed);
    dice roll{seed};
    const auto slots = random_cluster(roll, {9, {1, 2, 3}, true, 5});
    auto wanted = roll.one_of(meshes());
    if (!fits(slots, wanted)) continue;
    place_by_the_rules(roll, slots, wanted);
    wanted.spares = 0;
    const auto ranks = place_by_the_rules(roll, slots, wanted).ranks;
    wanted.ranks = static_cast<int>(ranks.size());
    CHECK(exhaustive::least_traffic{slots, wanted}.is_reached_by(ranks));
    ++placements;
  }
  CHECK(placements > 150);
}

TEST_CASE("the searches reject a worse assignment") {
  auto slots = racks({2, 2}, 1);
  request wanted{.ranks = 4};
  CHECK_FALSE(exhaustive::least_traffic{slots, wanted}.is_reached_by({0, 1, 2, 3}));
  wanted.axes = tensor(2).axes;
  lose(slots, wanted, {});
  CHECK_FALSE(exhaustive::fewest_moves{slots, wanted}.is_reached_by({0, 1, 2, 3}));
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

TEST_CASE("a replica is kept in another domain or on another host, as evenly as can be") {
  for (unsigned seed = 0; seed < 300; ++seed) {
    CAPTURE(seed);
    dice roll{seed};
    const auto slots = random_cluster(roll, {roll.between(4, 60), {1, 2, 4}, true});
    counts domains;
    counts hosts;
    for (const auto& each : slots) ++domains[domain_of(each)];
    for (const auto& each : slots) ++hosts[each.host];
    const auto keepers = choose_keepers(slots);
    REQUIRE(keepers.size() == (hosts.size() > 1 ? slots.size() : 0));
    if (keepers.empty()) continue;

    std::vector<int> loads(slots.size());
    for (int rank = 0; const int keeper : keepers) {
      CHECK(slots[keeper].host != slots[rank].host);
      CHECK((domain_of(slots[keeper]) != domain_of(slots[rank++])) == (domains.size() > 1));
      ++loads[keeper];
    }
    int largest = 0;
    for (const auto& [name, size] : domains.size() > 1 ? domains : hosts)
      largest = std::max(largest, size);
    const auto others = std::ssize(slots) - largest;
    CHECK(std::ranges::max(loads) == (largest + others - 1) / others);
  }
}

TEST_CASE("a keeper is below the same leaf if that has another domain, and on the same rail") {
  slots_t slots;
  for (int rack = 0; rack < 6; ++rack)
    add_host(slots, numbered("n", rack), {numbered("r", rack), {numbered("leaf", rack % 3)}});
  for (int rank = 0; const int keeper : choose_keepers(slots)) {
    CHECK(slots[keeper].where.switches == slots[rank].where.switches);
    CHECK(slots[keeper].index == slots[rank++].index);
  }
}
