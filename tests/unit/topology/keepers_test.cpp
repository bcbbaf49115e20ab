#include "placement_support.hpp"

using namespace test::placing;

TEST_SUITE_BEGIN("keepers");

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
