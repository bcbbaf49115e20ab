#include "../../../bench/placement/exhaustive.hpp"
#include "placement_support.hpp"

using namespace test::placing;

namespace {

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

TEST_SUITE_BEGIN("random_placement");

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
