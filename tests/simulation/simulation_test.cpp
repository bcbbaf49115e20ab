// The real protocol and records in a simulated world: time, network, store and training loop.
#include <doctest/doctest.h>

#include <stint/core/environment.hpp>

#include "world.hpp"

using simulation::bug;

TEST_CASE("no abandoned step comes back, no steps are mixed, and every job finishes") {
  const auto variables = stint::environment::of_process();
  const auto first = variables.number<unsigned>("STINT_TEST_FIRST_SEED").value_or(0);
  const auto seeds = variables.number<unsigned>("STINT_TEST_SEEDS").value_or(100'000);
  std::array<int, simulation::danger_names.size()> schedules_with{};
  for (auto seed = first; seed < first + seeds; ++seed) {
    CAPTURE(seed);
    simulation::world job{seed};
    job.is_traced = seeds == 1;
    const auto result = std::move(job).run();
    CHECK(result.violation == "");
    for (std::size_t i = 0; i < schedules_with.size(); ++i)
      schedules_with[i] += result.dangers[i] ? 1 : 0;
  }
  for (std::size_t i = 0; i < schedules_with.size(); ++i) {
    const std::string danger = simulation::danger_names[i];
    MESSAGE(schedules_with[i], " schedules: ", danger);
    CHECK(schedules_with[i] > 0);
  }
}

TEST_CASE("the simulation catches each planted bug") {
  const auto is_caught = [](bug planted, const std::string& violation) {
    for (unsigned seed = 0; seed < 20'000; ++seed) {
      if (simulation::world{seed, planted}.run().violation == violation) return true;
    }
    return false;
  };
  CHECK(is_caught(bug::newest_verdict_dropped, "a vote had an outcome on some survivors only"));
  CHECK(is_caught(bug::zombies_trusted, "survivors hold different steps"));
  CHECK(is_caught(bug::unreachable_taken_for_dead, "a rank that was cut off evicted the rest"));
  CHECK(is_caught(bug::forks_unrecorded, "an abandoned step came back"));
  CHECK(is_caught(bug::zombies_delete, "retention deleted the newest sound checkpoint"));
  CHECK(is_caught(bug::requests_dropped, "a process got the rank that it had given up"));
  CHECK(is_caught(bug::silent_neighbours_untold, "two members lost each other again and again"));
}
