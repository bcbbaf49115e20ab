#include <stint/elastic/detail/admission.hpp>
#include <stint/elastic/detail/futility.hpp>
#include <stint/elastic/detail/records.hpp>
#include <stint/elastic/detail/roll_call.hpp>

#include "support.hpp"

using namespace stint::detail;

namespace {

process named(char letter) { return {{static_cast<process_id>(letter)}}; }

roster roster_of(const std::string& letters, std::int64_t generation = 1) {
  roster all{generation};
  for (const char letter : letters) all.members.push_back({named(letter), generation});
  return all;
}

/// Members, a space, then spares.
std::string seat_letters(const std::string& before, const std::string& present, int size,
                         int inner = 1) {
  std::vector<process> processes;
  for (const char letter : present) processes.push_back(named(letter));
  const auto next = assign_seats(2, roster_of(before), processes, size, inner);
  CHECK(next.at(next.coordinator).who.id() == processes[0].id());
  std::string letters;
  for (const auto& each : next.members) letters += static_cast<char>(each.who.id());
  letters += ' ';
  for (const auto& each : next.spares) letters += static_cast<char>(each.id());
  return letters;
}

instant at(double time) { return deadline_after(stint::seconds{time}, {}); }

}  // namespace

TEST_SUITE_BEGIN("elastic");

TEST_CASE("as few survivors move as can") {
  CHECK(seat_letters("abcd", "acd", 3) == "adc ");
  CHECK(seat_letters("abcd", "bxcdy", 4) == "xbcd y");
  CHECK(seat_letters("abcd", "acd", 2, 2) == "ad c");
  CHECK(seat_letters("abcd", "cab", 2, 2) == "ac b");
  CHECK(seat_letters("", "xyz", 2) == "xy z");
}

TEST_CASE("a unanimous tally does not grow with the ranks") {
  tally all;
  for (const int rank : {3, 0, 4, 1, 2, 5}) all.merge(tally::of(rank, rank == 4 ? "no" : "yes"));
  CHECK(all.answers.at("yes") == std::vector{0, 4, 5, 6});
  CHECK(all.by_rank(6) == std::vector<std::string>{"yes", "yes", "yes", "yes", "no", "yes"});
}

TEST_CASE("no member of 4,096 has more than 64 children, and all reach the coordinator") {
  roster all{1, std::vector<seat>(4096), 1234};
  std::size_t edges = 0;
  for (int rank = 0; rank < all.size(); ++rank) {
    const auto children = tree_place{all, rank, 64}.children();
    REQUIRE(children.size() <= 64);
    for (const int child : children) REQUIRE(tree_place{all, child, 64}.parent() == rank);
    edges += children.size();
  }
  CHECK(edges == 4095);
  CHECK_FALSE(tree_place{all, 1234, 64}.parent());
}

TEST_CASE("a job without survivors waits for all its ranks, up to the join timeout") {
  const roll_call alone{{{.ranks = 3}}, {}, {1, named('a')}, 0, at(0)};
  CHECK_FALSE(alone.conclude(at(59)));
  CHECK(alone.conclude(at(61)));
}

TEST_CASE("a majority leaves a silent member at once, but one of two waits for the other") {
  roll_call three{{{.ranks = 3}}, roster_of("abc"), {2, named('a')}, 'c', at(0)};
  CHECK_FALSE(three.is_complete(at(0)));
  three.add({2, named('b')});
  CHECK(three.is_complete(at(0)));
  const roll_call two{{{.ranks = 2}}, roster_of("ab"), {2, named('a')}, 'b', at(0)};
  CHECK_FALSE(two.is_complete(at(9)));
  CHECK(two.is_complete(at(11)));
}

TEST_CASE("only an unbroken member's verdict settles a vote") {
  roll_call roll{{{.ranks = 3}}, roster_of("ab", 5), {6, named('a'), verdict{{5, 1}}}, 0, at(0)};
  roll.add({6, named('b'), verdict{{4, 9}}});
  roll.add({6, named('z'), verdict{{5, 2}}});
  const auto settlement = roll.conclude(at(0)).value_or(welcome{}).settlement.value_or(verdict{});
  CHECK(settlement.generation == 5);
  CHECK(settlement.round == 1);
}

TEST_CASE("an outsider takes over only a job that is provably dead or has stopped beating") {
  admission outsider{named('x'), {}};
  survey run{claim{1, named('a')}, roster_of("ab"), false, "one", false, false};
  CHECK_FALSE(outsider.may_claim(run, 1, at(100)));
  run.beat = "two";
  CHECK_FALSE(outsider.may_claim(run, 1, at(129)));
  CHECK_FALSE(outsider.may_claim(run, 1, at(158)));
  CHECK(outsider.may_claim(run, 1, at(160)));

  admission another{named('y'), {}};
  run.claimant_dead = true;
  CHECK_FALSE(another.may_claim(run, 1, at(200)));
  run.members_dead = true;
  CHECK(another.may_claim(run, 1, at(200)));
}

TEST_CASE("another protocol is refused by name, and another fingerprint once its job moves") {
  admission mine{named('x'),
                 {.fingerprint = {{"seed", "1"}}, .live_fingerprint = {{"steps", "9"}}}};
  CHECK_FALSE(mine.refusal({mine.claim_for(1)}));
  CHECK(mine.refusal({claim{1, {}, 99}}).value_or("").c_str() == doctest::Contains{"version 99"});
  survey other{claim{1, {}, protocol_version, {{"seed", "2"}}}};
  CHECK_FALSE(mine.refusal(other));
  other.beat = "another";
  CHECK(mine.refusal(other) == "its seed is 2, not 1; its steps is unset, not 9");
}

TEST_CASE("a later claim keeps a slow coordinator from sealing, and a repeated claim still wins") {
  const test::scratch_dir dir;
  const generation_records records{dir.store()};
  REQUIRE(records.try_claim({1, named('a')}));
  REQUIRE(records.try_seal(roster_of("ab")));
  CHECK(records.try_claim({2, named('a')}));
  CHECK(records.try_claim({2, named('a')}));
  CHECK_FALSE(records.try_claim({2, named('b')}));
  CHECK(records.try_claim({3, named('b')}).value_or(roster{}).generation == 1);
  CHECK_FALSE(records.try_seal(roster_of("a", 2)));
}

TEST_CASE("regrouping in vain ends with the first error") {
  futility_guard guard;
  const auto spin = [&] {
    for (int attempt = 0; attempt < 20; ++attempt) {
      guard.begin(roster_of("ab"));
      guard.note("attempt " + std::to_string(attempt));
    }
  };
  CHECK_FAILS(stint::error, "made no step: attempt 0", spin());
}

TEST_SUITE_END();
