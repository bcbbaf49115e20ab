// The real protocol over TLS and a directory, with threads for processes, and its records.
#include <latch>

#include <stint/elastic/detail/membership/client.hpp>
#include <stint/testing/detail/store_suite.hpp>

#include "support.hpp"

using namespace stint::detail;

namespace {

/// Runs `body` in the first generation of a job whose control tree has a fan-out of 2.
void in_job(int size,
            const std::function<void(membership_client&, const local_view&, member_link&)>& body) {
  const test::scratch_dir dir;
  std::latch done{size};
  on_threads(size, [&](int index) {
    const process self{{process_id(index + 1), "127.0.0.1"}, 1001 + index, "host"};
    membership_client client{
        {dir.store(), self, "the secret of one test", {{.ranks = size, .fan_out = 2}}},
        {[](const stint::event&) {}, [](auto, const auto&) {}, [](const auto&) {}}};
    const scope_exit stay{[&] { done.arrive_and_wait(); }};
    const auto view = client.await_generation(0).value();
    protocol_link link{client, view};
    body(client, view, link);
  });
}

/// Process `id` forms that generation alone.
bool form(const generation_records& records, std::int64_t generation, process_id id = 1) {
  return records.try_claim({generation, {{id}}}) &&
         records.try_seal({generation, {{{{id}}, generation}}});
}

/// As many surveys of a coordinator as it takes.
std::vector<std::string> pruned(const stint::any_store& store) {
  for (std::vector<std::string> names;;) {
    generation_records{store}.take_survey({.prunes = true});
    if (std::exchange(names, store.list("generations")) == names) return names;
  }
}

}  // namespace

TEST_SUITE_BEGIN("membership");

TEST_CASE("collect and scatter reach their ranks through a tree of three levels") {
  in_job(7, [](membership_client& /*client*/, const local_view& view, member_link& ranks) {
    const auto all = ranks.collect("ranks", ranks.rank() * 10);
    CHECK(all ==
          (ranks.is_coordinator() ? std::vector{0, 10, 20, 30, 40, 50, 60} : std::vector<int>{}));
    CHECK(ranks.scatter("ranks again", all) == ranks.rank() * 10);
    if (!ranks.is_coordinator()) CHECK(view.parent_rpc.port == 1000 + int(view.parent.where.id));
  });
}

TEST_CASE("an agreement above the limit is refused by name on all ranks, and is no fault") {
  in_job(4, [](membership_client& /*client*/, const local_view& view, member_link& ranks) {
    const std::string mine(view.self.node == 3 ? vote_set::max_bytes : 1, 'x');
    CHECK_FAILS(stint::config_error, "'lists' come to at least 256 MiB, and the limit is 256 MiB",
                ranks.gather("lists", mine));
    CHECK(ranks.sum("the living", 1) == 4);
  });
}

TEST_CASE("a leaver that has not exited yet is not in the next generation") {
  for (const int leaving_node : {0, 2}) {
    in_job(3, [&](membership_client& client, const local_view& view, member_link& ranks) {
      const bool leaves = view.self.node == leaving_node;
      ranks.end_in_order(leaves);
      if (!leaves) CHECK(client.await_generation(view.generation).value().size == 2);
    });
  }
}

TEST_CASE("old records are pruned, but for the forks and the run's id") {
  const test::scratch_dir dir;
  const generation_records records{dir.store()};
  const auto id = records.run_id();
  records.record_fork(3, {1, 40});
  for (int generation = 1; generation <= 100; ++generation) REQUIRE(form(records, generation));
  records.record_finish(7);

  const auto names = pruned(dir.store());
  CHECK(names.size() == 1 + 2 * 16 + 1);
  CHECK(names.at(1) == "00000085.claim.json");
  CHECK(records.run_id() == id);
  CHECK(records.is_abandoned({2, 41}));
  CHECK(records.take_survey({}).sealed == 100);

  CHECK_FALSE(records.are_gone_since(5));
  dir.store().remove("generations");
  CHECK(records.are_gone_since(5));
  CHECK_FALSE(records.take_survey({}).newest);
}

TEST_CASE("a process that wakes late can neither claim nor seal a pruned generation") {
  const test::scratch_dir dir;
  const generation_records records{dir.store()};
  REQUIRE(records.try_claim({1, {{2}}}));
  for (int generation = 2; generation <= 20; ++generation) REQUIRE(form(records, generation));
  const auto names = pruned(dir.store());
  REQUIRE(names.at(0) == "00000005.claim.json");

  CHECK_FALSE(records.try_seal({1, {{{{2}}, 1}}}));
  CHECK_FALSE(records.try_claim({4, {{3}}}));
  CHECK(pruned(dir.store()) == names);
  CHECK(records.try_claim({21, {{1}}}).value_or(member_list{}).generation == 20);
}

TEST_CASE("the last seal stays, however many claims have failed since") {
  const test::scratch_dir dir;
  const generation_records records{dir.store()};
  REQUIRE(form(records, 1));
  for (int generation = 2; generation <= 30; ++generation) records.try_claim({generation, {{2}}});
  pruned(dir.store());
  CHECK(records.try_claim({31, {{2}}}).value_or(member_list{}).generation == 1);
}

TEST_CASE("a beat of release 0.1, which has no step, still names its coordinator") {
  const test::scratch_dir dir;
  const generation_records records{dir.store()};
  REQUIRE(form(records, 1));
  auto beat = json_writer::write(beat_record{.generation = 1, .coordinator = {{2}}, .step = 5});
  dir.store().replace("generations/beat", bytes_of(to_line(beat)));
  CHECK(records.step_of_last_beat() == stint::version{1, 5});
  beat.erase("step");
  dir.store().replace("generations/beat", bytes_of(to_line(beat)));
  CHECK(records.take_survey({}).newest.value_or(claim{}).coordinator.id() == 2);
}

TEST_SUITE_END();
