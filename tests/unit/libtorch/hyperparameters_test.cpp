// Learning rates, schedulers and the optimizers' other coefficients.
#include "loop.hpp"

namespace test::libtorch {

TEST_CASE("coefficients that the update changes, and rates that each step sets, come back") {
  struct scheduled : loop {
    void compute() override {
      set_rate(step < 5 ? 0.05 : 0.01);
      loop::compute();
    }

    void update() override {
      loop::update();
      if (step != 1) return;
      auto& options = dynamic_cast<optim::AdamWOptions&>(optimizer.param_groups()[0].options());
      options.weight_decay(0.5).betas({0.5, 0.9});
    }
  };
  CHECK(ends_with_plain_weights<scheduled>());
}

TEST_CASE("a coefficient that the loop leaves alone can be edited between launches") {
  struct edited : loop {
    optim::SGDOptions& options =
        dynamic_cast<optim::SGDOptions&>(second.param_groups()[0].options()).momentum(0.5);
  };
  const test::scratch_dir dir;
  launch<loop>(dir, 1, 2);
  CHECK(launch<edited>(dir, 1, 4)[0]->options.momentum() == 0.5);
}

TEST_CASE("a plateau scheduler is refused when it acts") {
  struct on_plateau : loop {
    optim::ReduceLROnPlateauScheduler plateau{second, optim::ReduceLROnPlateauScheduler::min, 0.1F,
                                              1};
    void update() override {
      loop::update();
      plateau.step(1);
    }
  };
  CHECK_FAILS(stint::config_error, "ReduceLROnPlateauScheduler", launch_anew<on_plateau>());
}

TEST_CASE("learning rates that differ by rank are refused") {
  struct by_rank : loop {
    void before_loop() override { set_rate(0.1 * (1 + share.index)); }
  };
  CHECK_FAILS(stint::config_error, "the ranks' learning rates", launch_pair<by_rank>());
}

}  // namespace test::libtorch
