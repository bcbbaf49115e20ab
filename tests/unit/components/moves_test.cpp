// What processes ask of the assignment of ranks, and the blame of stragglers that builds on it.
#include <stint/elastic/detail/checks/state_checks.hpp>
#include <stint/elastic/detail/membership/rendezvous/rank_assignment.hpp>
#include <stint/elastic/detail/moves.hpp>
#include <stint/elastic/recovery.hpp>
#include <stint/health/detail/interfaces.hpp>

#include "harness.hpp"

TEST_SUITE_BEGIN("moves");

namespace moves_test {

using stint::detail::member_list;
using stint::detail::rank_request;
using requests = std::map<stint::detail::process_id, rank_request>;

/// A job with a process for each letter, which names its host. Process `i + 1` has had rank `i`,
/// and those beyond the ranks are spares.
struct lettered_job {
  lettered_job(const std::string& hosts, int ranks, int tensor = 1) {
    shape.ranks = ranks;
    shape.axes.push_back({"tensor", tensor});
    shape.granule = tensor;
    for (const char host : hosts) {
      auto& who = present.emplace_back();
      who.control.id = present.size();
      who.host = {host};
      if (previous.size() < ranks) previous.members.push_back({who, 1});
    }
  }

  member_list assign(const requests& asked) const {
    return stint::detail::rank_assignment{shape, previous, present, asked}.assign(2);
  }

  /// The next world's hosts, by rank.
  std::string hosts_after(const requests& asked) const {
    std::string hosts;
    for (const auto& each : assign(asked).members) hosts += each.who.host;
    return hosts;
  }

  stint::detail::job_shape shape{};
  member_list previous{1};
  std::vector<stint::detail::process> present;
};

rank_request avoiding(const char* host, bool must_leave) {
  return {.avoided = {{host, must_leave}}};
}

TEST_CASE("a survivor changes ranks with the nearest process on another host, and keeps working") {
  CHECK(lettered_job{"aabbcc", 6}.hosts_after({{1, {0}}}) == "baabcc");
  CHECK(lettered_job{"abcs", 3}.hosts_after({{3, {2}}}) == "acb");
  CHECK(lettered_job{"abc", 3}.hosts_after({{3, {0}}}) == "abc");
  CHECK(lettered_job{"aa", 2}.assign({{1, {0}}}).at(1).who.id() == 1);
  CHECK(lettered_job{"a", 1}.hosts_after({{1, {0}}}) == "a");
}

TEST_CASE("in a job of fixed size, survivors move only for an unusable link or a wrong result") {
  lettered_job job{"abcd", 4};
  job.shape.min_ranks = 4;
  CHECK(job.hosts_after({{1, {0}}}) == "abcd");
  CHECK(job.hosts_after({{1, {.other_than = 0, .was_wrong = true}}}) != "abcd");
  CHECK(job.hosts_after({{1, avoiding("b", false)}}) == "abcd");
  CHECK(job.hosts_after({{1, avoiding("b", true)}}) != "abcd");
}

TEST_CASE("a process that gets another part of the model must change its tensors") {
  std::array<float, 1> shard{};
  stint::state state;
  const auto add_for = [&](int rank) {
    state.remove("w");
    state.add("w", shard, {{4}, stint::flat_range{rank, rank + 1}, {"data"}});
  };
  auto& contents = stint::detail::state_access::of(state);
  const auto move_to = [&](int rank) {
    stint::detail::require_new_layout(contents, {0, 4, {{"data"}}}, {rank, 4, {{"data"}}});
  };
  add_for(0);
  contents.confirm({1, 1}, 1);
  move_to(0);
  CHECK_FAILS(stint::config_error, "is now rank 1, but has left 'w'", move_to(1));
  add_for(1);
  move_to(1);
}

TEST_CASE("two that ask do not take each other's ranks, and the candidate stays the coordinator") {
  const lettered_job job{"abcd", 4};
  const requests asked{{1, {0}}, {2, {1}}};
  CHECK(job.hosts_after(asked) == "cdab");
  CHECK(job.assign(asked).coordinator == 2);
}

TEST_CASE("a replacement does not get the rank that its hardware had, if a spare or a peer can") {
  for (const auto& [hosts, expected] : {std::pair{"abc", "acb"}, {"abcs", "abs"}}) {
    lettered_job job{hosts, 3};
    job.present[2].control.id = 9;
    CHECK(job.hosts_after({{9, {2}}}) == expected);
  }
}

TEST_CASE("inner groups move as a whole, and a confined run never leaves its domain") {
  lettered_job job{"aabbccdd", 8, 2};
  CHECK(job.hosts_after({{2, {1}}}) == "bbaaccdd");
  job.previous.confined = 4;
  for (auto& each : job.present) each.where.nvlink_domain = each.host < "c" ? "left" : "right";
  CHECK(job.hosts_after({{3, {2}}}) == "bbaaccdd");

  lettered_job one_host_each{"aaaabbbb", 8, 2};
  one_host_each.previous.confined = 4;
  CHECK(one_host_each.hosts_after({{1, {0}}}) == "bbbbaaaa");
}

TEST_CASE("the ends of a slow link are parted in the ring, unless spares can replace one") {
  const requests asked{{1, avoiding("b", false)}};
  CHECK(lettered_job{"abcd", 4}.hosts_after(asked) == "acbd");
  CHECK(lettered_job{"abcd", 4}.assign(asked).links.is_any_avoided);
  CHECK(lettered_job{"aabbccdd", 8}.hosts_after(asked) == "aaccbbdd");
  CHECK(lettered_job{"abc", 3}.hosts_after(asked) == "abc");

  const auto with_spare = lettered_job{"abcds", 4}.assign(asked);
  CHECK(with_spare.at(1).who.host == "s");
  CHECK(with_spare.spares.at(0).host == "b");
  CHECK(with_spare.left_out.empty());
  CHECK_FALSE(with_spare.links.is_any_avoided);
}

TEST_CASE("a host that must leave does so down to the minimum, and only one end of a link") {
  lettered_job job{"abcd", 4};
  const requests both{{1, avoiding("b", true)}, {2, avoiding("a", true)}};
  CHECK(job.hosts_after(both) == "adc");
  CHECK(job.assign(both).left_out == std::vector<std::string>{"b"});
  job.shape.min_ranks = 4;
  CHECK(job.hosts_after(both) == "acbd");
  CHECK(job.assign(both).left_out.empty());
}

TEST_CASE("two hosts that have lost each other share no edge of the next control tree") {
  auto members = lettered_job{"abcdefg", 7}.previous;
  stint::detail::assign_nodes(members, {});
  stint::detail::avoid_edges(members, 2, {{"b", "d"}, {"e", "b"}});
  std::string by_node(7, ' ');
  for (const auto& each : members.members) by_node.at(std::size_t(each.node)) = each.who.host[0];
  CHECK(by_node == "abcgfed");
}

/// Runs ranks whose steps take as long as `report_of` says. Moves are simulated: whenever the
/// generation ends, ranks 1 and 2 exchange their nodes.
struct slow_job {
  std::function<stint::step_report(int rank, const std::string& node)> report_of;
  int size = 4;
  int steps = 200;
  std::atomic<int> moves = 0;
  std::mutex mutex{};
  std::vector<std::string> blamed{};
  std::vector<std::string> warnings{};

  void run() {
    using namespace stint::detail;
    auto parts =
        test::both(stint::components::health({.checks = {.depth = stint::check_depth::none},
                                              .monitor_interval = stint::seconds{0}}),
                   stint::components::metrics({}));
    parts += stint::components::recovery();  // Or a move could cost the state.
    parts += builtin<move_component>(hook_order::drain, [](const rank_request&) {});
    test::on_hosts_with(size, parts, [&](test::component_host& host, int rank) {
      host.restore(1);
      auto& node = host.job->self.node;
      for (int i = 0; i < steps; ++i) {
        host.step(report_of(rank, node));
        if (rank <= 2) await_background(host);
        if (!host.gen->link->end()) continue;
        if (rank == 0) ++moves;
        if (rank == 1 || rank == 2) node = node == "host1" ? "host2" : "host1";
        host.restore(host.gen->number() + 1);
      }
      note_verdicts(host);
    });
  }

  void note_verdicts(test::component_host& host) {
    const std::scoped_lock lock{mutex};
    if (std::ranges::count(host.events.values_of("check"), "straggler") > 0)
      blamed.push_back(host.job->self.node);
    for (const auto& each : host.events.values_of("cause")) {
      if (each.find("no host is blamed") != std::string::npos) warnings.push_back(each);
    }
  }

  /// Findings are handled in order, on the thread that also writes the records.
  static void await_background(test::component_host& host) {
    const auto check = "after step " + std::to_string(host.gen->step());
    host.job->find<stint::detail::health_service>()->report({check, ""});
    while (std::ranges::count(host.events.values_of("check"), check) == 0)
      std::this_thread::sleep_for(stint::seconds{0.0002});
  }
};

stint::step_report taking(bool is_slow) { return {.compute = stint::seconds{is_slow ? 0.2 : 0.1}}; }

TEST_CASE("slowness that stays with the hardware is a finding, after one move") {
  slow_job job{[](int, const std::string& node) { return taking(node == "host2"); }, 4, 50};
  job.run();
  CHECK(job.moves == 1);
  CHECK(job.blamed == std::vector<std::string>{"host2"});
  CHECK(job.warnings.empty());
}

TEST_CASE("slowness that follows the rank is the program's, which is said once") {
  slow_job job{[](int rank, const std::string&) { return taking(rank == 2); }};
  job.run();
  CHECK(job.moves == 1);
  CHECK(job.blamed.empty());
  REQUIRE(job.warnings.size() == 1);
  CHECK(job.warnings[0].starts_with("rank 2 is slow on any hardware"));
}

TEST_CASE("hardware is not blamed if its successor is slow too") {
  std::atomic<bool> has_moved = false;
  slow_job job{[&](int rank, const std::string& node) {
                 if (rank == 1 && node == "host2") has_moved = true;
                 return taking(rank == 2 || (rank == 1 && has_moved));
               },
               5, 55};
  job.run();
  CHECK(job.moves == 1);
  CHECK(job.blamed.empty());
}

TEST_CASE("a straggler is found among more groups of peers than one vote has room for") {
  // Three ranks have the same work. Each of the others has more, and takes longer still.
  slow_job job{[](int rank, const std::string& node) {
                 if (rank <= 2) return taking(node == "host2");
                 return stint::step_report{.work = rank, .compute = stint::seconds{0.1 * rank}};
               },
               82, 90};
  job.run();
  CHECK(job.blamed == std::vector<std::string>{"host2"});
}

}  // namespace moves_test

TEST_SUITE_END();
