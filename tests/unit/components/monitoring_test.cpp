// The components that watch a job: the watchdog, health, corruption and metrics.
#include <stint/health/detail/interfaces.hpp>
#include <stint/health/detail/quarantine.hpp>

#include "harness.hpp"

TEST_SUITE_BEGIN("monitoring");

namespace {

stint::component_list health_without_hardware() {
  return stint::components::health(
      {.checks = {.depth = stint::check_depth::none}, .monitor_interval = stint::seconds{0}});
}

void wait_until(const std::function<bool()>& holds) {
  while (!holds()) std::this_thread::sleep_for(stint::seconds{0.005});
}

}  // namespace

TEST_CASE("the watchdog ends a generation whose thread makes no progress, and names the wait") {
  const test::scratch_dir dir;
  stint::testing::in_memory_group::run(1, [&](stint::control_group& ranks) {
    stint::options setup;
    setup.hang_timeout = stint::seconds{0.5};
    test::component_host host{dir, ranks, stint::components::watchdog({.dump_stacks = false}),
                              setup};
    host.join(1);
    host.gen->activity.wait_for(
        "the data", [&] { wait_until([&] { return host.gen->traffic.is_stopped(); }); });
    const auto end = host.gen->link->end().value_or(stint::detail::fault{});
    CHECK(end.kind == stint::detail::fault_kind::stalled);
    CHECK(end.cause == "the data timed out after 0.5 s");
  });
}

TEST_CASE("metrics log the mean compute time, and what the slowest rank has cost") {
  test::on_hosts_with(2, stint::components::metrics({}), [](test::component_host& host, int rank) {
    host.restore(1);
    const auto news = host.step(
        {.data_wait = stint::seconds{0.5 * rank}, .compute = stint::seconds{1 + 2 * rank}});
    CHECK(news.number("compute_s") == doctest::Approx(2).epsilon(0.01));
    CHECK(news.number("waiting_s") == doctest::Approx(1).epsilon(0.02));
    CHECK(news.number("data_wait_s") == doctest::Approx(0.5).epsilon(0.01));
  });
}

TEST_CASE("a replica that differs once is restarted, unless the repeated steps blame the program") {
  bool recurs = false;
  SUBCASE("a flipped bit") {}
  SUBCASE("a branch of the program's") { recurs = true; }
  auto parts = test::both(health_without_hardware(), stint::components::corruption({}));
  test::on_hosts_with(3, parts += test::saving_every(4), [&](test::component_host& host, int rank) {
    const auto* health = host.job->find<stint::detail::health_service>();
    host.restore(1);
    host.steps(5);
    test::saved_steps(host);
    if (rank == 2) host.increment = 2;
    host.steps(3);
    CHECK_FAILS(stint::regroup, "last agreed after step 4", host.step());
    CHECK(test::saved_steps(host) == std::vector<std::int64_t>{4, 8});
    CHECK(host.restore(2) == stint::restored_from::checkpoint);
    CHECK(host.weights[0] == 4);
    if (!recurs) host.increment = 1;
    host.steps(4);
    CHECK(health->verdict() == stint::remedy::ignore);
    if (recurs) {
      CHECK_FAILS(stint::config_error, "differ in 'weights'", host.step());
    } else {
      host.step();
    }
    host.gen->ranks().barrier("all have judged");
    CHECK(health->verdict() ==
          (rank == 2 && !recurs ? stint::remedy::restart : stint::remedy::ignore));
    CHECK(stint::detail::quarantine{host.job->markers}.nodes().empty());
  });
}

TEST_CASE("a rank that differs again, in another tensor, is evicted at once") {
  auto parts = test::both(health_without_hardware(), stint::components::corruption({}));
  test::on_hosts_with(3, parts += test::saving_every(4), [](test::component_host& host, int rank) {
    std::array<float, 1> other{};
    host.state.add("other", other);
    host.restore(1);
    host.steps(5);
    test::saved_steps(host);
    if (rank == 2) host.weights[0] = -1;
    host.steps(3);
    CHECK_THROWS_AS(host.step(), stint::regroup);
    test::saved_steps(host);
    host.restore(2);
    if (rank == 2) other[0] = -1;
    host.steps(4);
    if (rank == 2) {
      CHECK_FAILS(stint::fatal_error, "where 2 of 3 ranks have", host.step());
    } else {
      CHECK_THROWS_AS(host.step(), stint::regroup);
    }
    test::saved_steps(host);
    CHECK(stint::detail::quarantine{host.job->markers}.nodes() ==
          std::vector<std::string>{"host2"});
  });
}

TEST_CASE("a run that has found corruption is refused by a job that cannot undo it") {
  test::on_hosts_with(1, test::saving_every(1), [](test::component_host& host, int) {
    host.job->timeline.note_corruption(1, 4);
    CHECK_FAILS(stint::config_error, "corrupted after step 4", host.restore(2));
  });
}

TEST_SUITE_END();
