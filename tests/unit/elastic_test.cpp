#include <sys/wait.h>

#include <stint/elastic/detail/checkpointing/save_schedule.hpp>
#include <stint/elastic/detail/membership/local_view.hpp>
#include <stint/elastic/detail/membership/rendezvous/election_policy.hpp>
#include <stint/elastic/detail/membership/rendezvous/join_tracker.hpp>
#include <stint/elastic/detail/membership/rendezvous/rank_assignment.hpp>
#include <stint/elastic/detail/membership/rendezvous/records.hpp>
#include <stint/elastic/detail/membership/rendezvous/relays.hpp>
#include <stint/elastic/detail/membership/restart_limit.hpp>
#include <stint/elastic/detail/recovery/memory_window.hpp>
#include <stint/elastic/detail/snapshot/inventory.hpp>
#include <stint/elastic/detail/snapshot/redundancy.hpp>
#include <stint/elastic/detail/step_durations.hpp>

#include "support.hpp"

using namespace stint::detail;

namespace {

process named(char letter) { return {{static_cast<process_id>(letter)}}; }

member_list members_of(const std::string& letters, std::int64_t generation = 1) {
  member_list all{generation};
  for (const char letter : letters) all.members.push_back({named(letter), generation});
  return all;
}

/// `racks` has each present process's NVLink domain, if they have any.
std::vector<process> processes_of(const std::string& letters, const std::string& racks = {}) {
  std::vector<process> all;
  for (const char letter : letters) {
    auto who = named(letter);
    if (!racks.empty()) {
      who.host = {letter};
      who.where.nvlink_domain = {racks.at(all.size())};
      who.has_nvlink = true;
    }
    all.push_back(who);
  }
  return all;
}

/// Members, a space, then spares.
std::string letters_of(const member_list& next) {
  std::string letters;
  for (const auto& each : next.members) letters += static_cast<char>(each.who.id());
  letters += ' ';
  for (const auto& each : next.spares) letters += static_cast<char>(each.id());
  return letters;
}

std::string assigned(const std::string& before, const std::string& present, int size,
                     const std::vector<stint::axis>& axes = {{"data"}}) {
  const job_shape shape{{.ranks = size, .axes = axes}};
  return letters_of(rank_assignment{shape, members_of(before), processes_of(present)}.assign(2));
}

std::vector<stint::axis> pairs() { return {{"data"}, {"tensor", 2}}; }

member_status says(char letter, peer_state state = peer_state::joined,
                   std::optional<verdict> seen = {}) {
  return {static_cast<process_id>(letter), state, std::move(seen)};
}

/// One process for each letter, on the host of that name.
std::vector<process> on_hosts(const std::string& letters) {
  std::vector<process> all;
  for (const char letter : letters) all.push_back({.host = {letter}, .memory = {letter}});
  return all;
}

instant at(double time) { return deadline_after(stint::seconds{time}, {}); }

}  // namespace

TEST_SUITE_BEGIN("elastic");

TEST_CASE("a spare takes the lost coordinates, and nobody else moves") {
  CHECK(assigned("abcd", "bxcdy", 4) == "xbcd y");
  CHECK(assigned("abcdef", "acdefx", 6, pairs()) == "axcdef ");
  CHECK(assigned("", "xyz", 2) == "xy z");
}

TEST_CASE("without a spare the broken replica is dropped, and the others stay whole") {
  CHECK(assigned("abcd", "acd", 3) == "adc ");
  CHECK(assigned("abcd", "acd", 2, pairs()) == "cd a");
  CHECK(assigned("abcdef", "acdef", 4, pairs()) == "efcd a");
  CHECK(assigned("abcdef", "bcef", 4, pairs()) == "cbef ");
  // Two pipeline stages outside three replicas: ad, be and cf.
  CHECK(assigned("abcdef", "bcdef", 4, {{"stage", 2}, {"data"}}) == "cbfe d");
}

TEST_CASE("a spare joins an inner group only from its own NVLink domain") {
  const job_shape shape{{.ranks = 4, .axes = pairs()}};
  const auto first = rank_assignment{shape, {}, processes_of("abcd", "1212")}.assign(1);
  CHECK(letters_of(first) == "acbd ");
  const auto after = [&](const char* present, const char* racks) {
    return letters_of(rank_assignment{shape, first, processes_of(present, racks)}.assign(2));
  };
  CHECK(after("abdx", "1221") == "axbd ");
  CHECK(after("abdx", "1223") == "bd ax");
  CHECK(after("abdxy", "12233") == "xybd a");

  const auto grows_with = [&](const char* racks) {
    std::map<process_id, process> spares;
    for (const auto& each : processes_of("ax", racks)) spares[each.id()] = each;
    return rank_assignment::could_grow(shape, {.size = 2, .confined = first.confined}, spares);
  };
  CHECK(grows_with("11"));
  CHECK_FALSE(grows_with("13"));
}

TEST_CASE("groups are confined only where there is NVLink, or where the user asks") {
  const auto size_with = [](const char* confine, bool has_nvlink) {
    auto present = processes_of("abcd", "1112");
    for (auto& each : present) each.has_nvlink = has_nvlink;
    return rank_assignment{{{.ranks = 4, .axes = pairs(), .confine = confine}}, {}, present}.size();
  };
  CHECK(size_with("", true) == 2);
  CHECK(size_with("none", true) == 4);
  CHECK(size_with("", false) == 4);
  CHECK(size_with("tensor", false) == 2);
}

TEST_CASE("the world has the largest size that all meshes and the user allow") {
  const job_shape shape{{.ranks = 24, .legal_size = [](int ranks) { return ranks != 18; }}, 6};
  CHECK(shape.usable(30) == 24);
  CHECK(shape.usable(23) == 12);
  CHECK(shape.usable(5) == 0);
}

TEST_CASE("a replica is kept on another host, and each rank keeps one where that can be") {
  for (const std::string hosts : {"ab", "aabb", "abab", "aabbc", "abcabc", "aaab", "baaaaac"}) {
    CAPTURE(hosts);
    const auto keepers = choose_keepers(on_hosts(hosts));
    REQUIRE(keepers.size() == hosts.size());
    for (std::size_t rank = 0; rank < hosts.size(); ++rank) {
      CHECK(hosts.at(static_cast<std::size_t>(keepers[rank])) != hosts[rank]);
    }
    const bool is_even = 2 * std::ranges::count(hosts, 'a') <= std::ssize(hosts);
    CHECK((std::set(keepers.begin(), keepers.end()).size() == hosts.size()) == is_even);
  }
  CHECK(choose_keepers(on_hosts("aaa")).empty());
}

TEST_CASE("state needs snapshots if one fault or a new size can take a part of it") {
  const auto needs = [](const std::vector<std::string>& split, const std::string& hosts) {
    const stint::mesh ranks{0, static_cast<int>(hosts.size()), {{"data"}, {"tensor", 2}}};
    return is_fragile(split, ranks, on_hosts(hosts));
  };
  CHECK_FALSE(needs({}, "aabb"));
  CHECK_FALSE(needs({"tensor"}, "aabb"));
  CHECK_FALSE(needs({"tensor"}, "aaaa"));
  CHECK(needs({"tensor"}, "abab"));
  CHECK(needs({"tensor"}, "aa"));
  CHECK(needs({"data"}, "abab"));

  const stint::mesh ranks{0, 4, pairs()};
  const std::vector<std::string> split{"tensor"};
  CHECK_FALSE(is_fragile(split, ranks, processes_of("abcd", "1122")));
  CHECK(is_fragile(split, ranks, processes_of("abcd", "1212")));

  CHECK(share_one_fabric(processes_of("abcd", "1111")));
  CHECK_FALSE(share_one_fabric(processes_of("abcd", "1112")));
  CHECK_FALSE(share_one_fabric(on_hosts("aaaa")));
}

TEST_CASE("the snapshot to keep is the newest that is replicated, or else complete") {
  snapshot_inventory found;
  const auto add = [&](std::int64_t step, const std::vector<int>& ranks) {
    for (const int rank : ranks) found[{1, step}][rank].push_back({{.ranks = 2}});
  };
  add(3, {0, 0, 1, 1});
  add(8, {0, 0, 1, 1});
  add(9, {0, 0, 1});
  add(10, {0, 0});
  CHECK(best_to_keep(found, 2, 10) == stint::version{1, 8});
  CHECK(best_to_keep(found, 9, 10) == stint::version{1, 9});
  CHECK(best_to_keep(found, 2, 7) == stint::version{1, 3});
  CHECK_FALSE(best_to_keep(found, 10, 10));
}

TEST_CASE("the hang timeout follows the longest recent step, between its bounds") {
  step_durations times;
  const auto after = [&](int steps, double each) {
    for (int i = 0; i < steps; ++i) times.note(stint::seconds{each});
    return times.timeout(10, stint::seconds{60}, stint::seconds{600}).count();
  };
  CHECK(after(1, 1) == 600);
  CHECK(after(9, 1) == 60);
  CHECK(after(1, 20) == 200);
  CHECK(after(1, 90) == 600);
  CHECK(after(100, 7) == 70);
}

TEST_CASE("a unanimous vote set does not grow with the ranks") {
  vote_set all;
  for (const int rank : {3, 0, 4, 1, 2, 5}) all.merge(vote_set::of(rank, rank == 4 ? "no" : "yes"));
  CHECK(all.answers.at("yes") == std::vector{0, 4, 5, 6});
  CHECK(all.ranks_saying("yes") == std::vector{0, 1, 2, 3, 5});
}

TEST_CASE("a vote keeps a bounded sample of histograms, each with all of its ranks") {
  vote_set all;
  for (std::uint64_t subtree = 0; subtree < 8; ++subtree) {
    vote_set merged;
    for (std::uint64_t group = 0; group < 576; ++group)
      merged.merge({.samples = {{(group * 7 + subtree) % 576, {{subtree, 1}}}}});
    all.merge(merged);
  }
  CHECK(all.samples.size() == 64);
  for (const auto& [group, values] : all.samples) CHECK(total_of(values) == 8);
}

TEST_CASE("members keep their nodes in the control tree, whatever becomes of their ranks") {
  auto next = members_of("xedcb");
  next.coordinator = 3;
  assign_nodes(next, {{'a', 0}, {'b', 1}, {'c', 2}, {'d', 3}, {'e', 5}});
  CHECK(nodes_of(next) == node_map{{'c', 0}, {'b', 1}, {'x', 2}, {'d', 3}, {'e', 4}});
}

TEST_CASE("a job without survivors waits for all its ranks, and a little for its spares") {
  join_tracker tracker{{{.ranks = 2, .spares = 1}}, 1, {}, at(0)};
  const auto arrives = [&](char letter, double time) {
    tracker.expect(named(letter));
    tracker.update(says(letter), at(time));
  };
  arrives('a', 0);
  CHECK(tracker.fewest_ranks(at(59)) == 2);
  CHECK(tracker.fewest_ranks(at(61)) == 1);
  arrives('b', 20);
  CHECK(tracker.awaits_spares(at(24)));
  CHECK_FALSE(tracker.awaits_spares(at(26)));
  CHECK_FALSE(tracker.have_all_arrived(at(26)));
  arrives('c', 30);
  CHECK_FALSE(tracker.awaits_spares(at(30)));
  CHECK_FALSE(tracker.have_all_arrived(at(30)));
  CHECK(tracker.have_all_arrived(at(36)));
}

TEST_CASE("with confined groups, a candidate waits for each spare and not just for enough") {
  for (const int confined : {1, 2}) {
    auto previous = members_of("ab");
    previous.confined = confined;
    previous.spares = processes_of("xy");
    join_tracker tracker{{{.ranks = 2}}, 2, previous, at(0)};
    tracker.update(says('a'), at(0));
    tracker.update({'b', peer_state::dead}, at(0));
    tracker.update(says('x'), at(0));
    CHECK(tracker.is_complete(at(0.1)) == (confined == 1));
    CHECK(tracker.is_complete(at(2)));
    tracker.update(says('y'), at(0.1));
    CHECK(tracker.is_complete(at(0.1)));
  }
}

TEST_CASE("at a cold start, those who came through a bootstrap relay become its children") {
  bootstrap_relays relays{{{.ranks = 7, .fan_out = 2}}};
  for (const auto* arrival : {"AA", "BB", "xB", "yB", "zB", "wA"}) {
    CHECK(relays.on_arrival(named(arrival[0]).control, static_cast<process_id>(arrival[1])) ==
          (arrival[0] == 'B'));
  }
  CHECK(relays.nodes() == node_map{{'A', 1}, {'B', 2}, {'w', 3}, {'x', 5}, {'y', 6}});
}

TEST_CASE("a message comes through whole, and no part of one is taken for a message") {
  const join_message sent{
      7, {says('a', peer_state::hung, verdict{{5, 1, vote_set::of(3, "yes")}})}, {named('b')}};
  const auto frame = encode(sent);
  CHECK(write_json(std::get<join_message>(decode(frame))) == write_json(sent));
  for (std::size_t length = 0; length < frame.size(); ++length) {
    CHECK_THROWS_AS(decode(frame.substr(0, length)), stint::regroup);
  }
}

TEST_CASE("a candidate waits for the silent by how many are on its side") {
  const auto wait_of = [](const std::vector<member_status>& answers) {
    join_tracker tracker{{{.ranks = 4}}, 2, members_of("abcd"), at(0)};
    for (const auto& each : answers) tracker.update(each, at(0));
    int waited = 0;
    while (!tracker.is_complete(at(waited))) ++waited;
    return waited;
  };
  CHECK(wait_of({says('a'), says('b'), says('c'), says('d', peer_state::silent)}) == 0);
  CHECK(wait_of({says('a'), says('b'), says('c')}) == 2);
  CHECK(wait_of({says('a'), says('b'), says('c', peer_state::dead)}) == 2);
  CHECK(wait_of({says('a'), says('b'), says('c', peer_state::silent)}) == 10);
  CHECK(wait_of({says('a'), says('b'), says('c'), says('d', peer_state::hung)}) == 10);
}

TEST_CASE("only an unbroken member's verdict decides a vote") {
  join_tracker tracker{{{.ranks = 3}}, 6, members_of("ab", 5), at(0)};
  tracker.expect(named('z'));
  tracker.update(says('a', peer_state::joined, verdict{{5, 1}}), at(0));
  tracker.update(says('b', peer_state::joined, verdict{{4, 9}}), at(0));
  tracker.update(says('z', peer_state::joined, verdict{{5, 2}}), at(0));
  REQUIRE(tracker.witness() != nullptr);
  CHECK(tracker.witness()->id == 'a');
}

TEST_CASE("an outsider takes over only a job that is provably dead or has stopped beating") {
  election_policy outsider{named('x'), {}};
  survey run{claim{1, named('a')}, 1, false, "one"};
  CHECK_FALSE(outsider.may_claim(run, 1, at(100)));
  run.beat = "two";
  CHECK_FALSE(outsider.may_claim(run, 1, at(129)));
  CHECK_FALSE(outsider.may_claim(run, 1, at(158)));
  CHECK(outsider.may_claim(run, 1, at(160)));

  election_policy another{named('y'), {}};
  run.coordinator_dead = true;
  CHECK_FALSE(another.may_claim(run, 1, at(200)));
  run.all_members_dead = true;
  CHECK(another.may_claim(run, 1, at(200)));
}

TEST_CASE("a state beyond the start of a later generation is abandoned") {
  const test::scratch_dir dir;
  const generation_records records{dir.store()};
  records.record_fork(5, {3, 40});
  CHECK(records.is_abandoned({3, 41}));
  CHECK(records.is_abandoned({4, 7}));
  CHECK_FALSE(records.is_abandoned({3, 40}));
  CHECK_FALSE(records.is_abandoned({5, 41}));
}

TEST_CASE("another protocol is refused by name, and another fingerprint once its job moves") {
  election_policy mine{named('x'),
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
  REQUIRE(records.try_seal(members_of("ab")));
  CHECK(records.try_claim({2, named('a')}));
  CHECK(records.try_claim({2, named('a')}));
  CHECK_FALSE(records.try_claim({2, named('b')}));
  CHECK(records.try_claim({3, named('b')}).value_or(member_list{}).generation == 1);
  CHECK_FALSE(records.try_seal(members_of("a", 2)));
}

TEST_CASE("regrouping in vain ends with the first error") {
  restart_limit limit;
  const auto spin = [&] {
    for (int attempt = 0; attempt < 20; ++attempt) {
      limit.begin({attempt + 1, 2});
      limit.progress(0);
      limit.note("attempt " + std::to_string(attempt));
    }
  };
  CHECK_FAILS(stint::no_progress, "made no new step: attempt 0", spin());
}

TEST_CASE("generations that fail while a fabric may recover are exempt only for a time") {
  restart_limit limit;
  int attempt = 0;
  const auto spin = [&] {
    while (++attempt < 1000) {
      limit.begin({attempt, 2});
      limit.exempt(stint::seconds{200}, at(attempt));
    }
  };
  CHECK_THROWS_AS(spin(), stint::no_progress);
  CHECK(attempt == 211);
}

TEST_CASE("a window gives another process's bytes, but not if its token is elsewhere") {
  const std::atomic<std::uint64_t> token = 77;
  std::string theirs = "the donor's";
  const auto bytes = std::as_writable_bytes(std::span{theirs});
  auto window = memory_window::onto(std::array{bytes.subspan(4), bytes.first(4)}, token);
  window.pid = ::fork();
  if (window.pid == 0) ::pause();
  theirs[0] = 'T';
  std::string mine(theirs.size(), ' ');
  const auto into = std::as_writable_bytes(std::span{mine});
  errno = 0;
  if (window.copy_to(into)) {
    CHECK(mine == "donor'sthe ");
  } else {
    CHECK((errno == ENOSYS || errno == EPERM));
  }
  CHECK_FALSE(window.copy_to(into.first(3)));
  window.token = 78;
  CHECK_FALSE(window.copy_to(into));
  window.token = token;
  ::kill(static_cast<pid_t>(window.pid), SIGKILL);
  ::waitpid(static_cast<pid_t>(window.pid), nullptr, 0);
  CHECK_FALSE(window.copy_to(into));
}

TEST_CASE("the lag counts from the last save that no rank was late with or lost") {
  lag_watch watch;
  const auto behind = [&](std::int64_t step, bool is_busy, bool has_failed) {
    const auto news = watch.note(step, is_busy, has_failed);
    return news ? news->number("steps") : 0;
  };
  watch.begin_generation(100);
  CHECK(behind(110, false, false) == 0);
  CHECK(behind(120, true, false) == 20);
  CHECK(behind(130, false, false) == 0);
  CHECK(behind(140, false, true) == 30);
  watch.begin_generation(145);
  CHECK(behind(150, false, false) == 0);
  CHECK(behind(160, true, false) == 50);
}

TEST_SUITE_END();
