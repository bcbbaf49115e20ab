#include "simulation.hpp"
#include "support.hpp"

TEST_SUITE_BEGIN("protocol");

TEST_CASE("in simulation, every step is applied by all survivors or none, and the job finishes") {
  const auto seeds =
      stint::environment::of_process().number<unsigned>("STINT_TEST_SEEDS").value_or(2000);
  int settlements = 0;
  for (unsigned seed = 0; seed < seeds; ++seed) {
    CAPTURE(seed);
    simulation::world job{{seed}};
    REQUIRE(job.run() == "");
    settlements += job.settlements();
  }
  CHECK(settlements > 0);
}

TEST_CASE("the simulation catches a coordinator that forgets what survivors saw") {
  unsigned seed = 0;
  while (seed < 2000 && simulation::world{{seed, true}}.run().empty()) ++seed;
  CHECK(simulation::world{{seed, true}}.run().starts_with("members hold both"));
}

TEST_SUITE_END();
