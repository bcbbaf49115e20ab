#include "placement_support.hpp"

using namespace test::placing;

namespace {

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

}  // namespace

TEST_SUITE_BEGIN("reassignment");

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
