// The components that a restore can take the state from.
#include <stint/elastic/detail/snapshot/bandwidth_budget.hpp>
#include <stint/elastic/detail/snapshot/shared_memory_pool.hpp>

#include "harness.hpp"

TEST_SUITE_BEGIN("restoring");

using stint::restored_from;

TEST_CASE("recovery heals a newcomer from its peers, and loses no step") {
  test::on_hosts_with(3, stint::components::recovery(), [](test::component_host& host, int rank) {
    CHECK(host.restore(1) == restored_from::initial_values);
    host.steps(5);
    CHECK(host.restore(2) == restored_from::own_memory);
    if (rank == 1) host.weights = {};
    CHECK(host.restore(3, rank == 1 ? 3 : 1) == restored_from::peers);
    CHECK(host.gen->step() == 5);
    CHECK(host.weights[3] == 5);
  });
}

TEST_CASE("snapshots give back the last step when no rank holds it") {
  const test::scratch_dir dir;
  stint::testing::in_memory_group::run(2, [&](stint::control_group& ranks) {
    // As a launcher lends it, but sized first: qemu does not share what is mapped past a file's
    // end.
    const auto memory = stint::detail::shared_memory_pool::make_memory();
    REQUIRE(::ftruncate(memory.get(), off_t{1} << 43U) == 0);
    const auto path = "/proc/self/fd/" + std::to_string(memory.get());
    test::component_host host{
        dir, ranks, stint::components::snapshots({.max_lost_steps = 1, .snapshot_memory = path})};
    host.restore(1);
    host.steps(4);
    host.release_state();
    host.weights = {};
    CHECK(host.restore(2, 2) == restored_from::snapshot);
    CHECK(host.gen->step() == 4);
    CHECK(host.weights[0] == 4);
  });
}

TEST_CASE("checkpointing saves on its schedule, when a rank asks, and at the finish") {
  test::on_hosts_with(2, test::saving_every(3), [](test::component_host& host, int rank) {
    host.restore(1);
    host.steps(3);
    CHECK(test::saved_steps(host) == std::vector<std::int64_t>{3});
    host.step({}, rank == 1 ? stint::step_vote::save : nullptr);
    CHECK(test::saved_steps(host) == std::vector<std::int64_t>{3, 4});
    host.step();
    host.finish();
    CHECK(test::saved_steps(host) == std::vector<std::int64_t>{3, 4, 5});
  });
}

TEST_CASE("a checkpoint is completed with the tree, and through the store once the tree is gone") {
  test::on_hosts_with(6, test::saving_every(1), [](test::component_host& host, int rank) {
    const auto& run = host.job->stores.checkpoints;
    host.restore(1);
    // No writer can win this claim, so only the tree can complete step 1.
    if (rank == 0) run.create("checkpoints/gen-00000001-step-000000000001/claims/all", {});
    host.step();
    CHECK(test::saved_steps(host) == std::vector<std::int64_t>{1});
    host.gen->link->abandon(stint::detail::fault_kind::reported, "a fault");
    host.step();
    CHECK(test::saved_steps(host) == std::vector<std::int64_t>{1, 2});
    for (const auto& each : stint::list_checkpoints(run))
      CHECK(stint::verify_checkpoint(run, each.key).empty());
  });
}

TEST_CASE("the coordinator completes a checkpoint whose receipts were lost on the way") {
  const auto parts = test::saving_every(100);
  test::on_hosts_with(3, parts, [](test::component_host& host, int rank) {
    host.restore(1);
    if (rank == 0) {
      // The root expects a child that never comes.
      host.gen->view.children[1] = {};
      host.builtins()[0]->after_join(*host.gen);
    }
    host.step({}, stint::step_vote::save);
    CHECK(test::saved_steps(host).empty());
    host.step();
    CHECK(test::saved_steps(host) == std::vector<std::int64_t>{1});
  });
}

TEST_CASE("a replica keeps to its budget of bandwidth, until somebody waits for it") {
  using stint::detail::clock;
  stint::detail::bandwidth_budget budget;
  budget.begin(1000);
  const auto begun = clock::now();
  for (int part = 0; part < 3; ++part) budget.spend(10, {});
  CHECK(clock::now() - begun >= stint::seconds{0.02});
  budget.spend(1'000'000'000, {});
  const std::jthread next_part{[&] { budget.spend(1, {}); }};  // Its turn is in eleven days.
  budget.lift();
}

TEST_CASE("with checkpointing alone, a newcomer sends all ranks back to the newest checkpoint") {
  test::on_hosts_with(2, test::saving_every(3), [](test::component_host& host, int rank) {
    host.restore(1);
    host.steps(5);
    test::saved_steps(host);
    CHECK(host.restore(2, rank == 1 ? 2 : 1) == restored_from::checkpoint);
    CHECK(host.gen->step() == 3);
    CHECK(host.weights[0] == 3);
  });
}

TEST_CASE("a job without checkpointing does not start afresh beside a run's checkpoints") {
  const test::scratch_dir dir;
  stint::testing::in_memory_group::run(1, [&](stint::control_group& ranks) {
    test::component_host saving{dir, ranks, test::saving_every(1)};
    saving.restore(1);
    saving.step();
    saving.finish();
    test::component_host later{dir, ranks, stint::components::recovery()};
    CHECK_FAILS(stint::config_error, "a job without checkpointing cannot go on",
                later.restore(2, 2));
  });
}

TEST_SUITE_END();
