#pragma once

#include <array>
#include <iostream>
#include <stint/stint.hpp>

/// The model of both examples. It fits y = 3x + 1 on any number of ranks.
class line_fit {
 public:
  stint::state state;

  line_fit() {
    state.add("weights", weights_);
    sampler_.add_to(state);
  }

  void train(stint::generation<stint::host>& gen) {
    const auto steps = stint::environment::of_process().number<int>("STEPS").value_or(2000);
    gen.restore(state);
    while (gen.steps_remain(steps)) step(gen);
    if (!gen.is_coordinator()) return;
    std::cout << "y = " << weights_[0] << "x + " << weights_[1] << " after " << gen.step()
              << " steps\n";
  }

 private:
  static constexpr int batch = 64;

  void step(stint::generation<stint::host>& gen) {
    sums_ = {};
    for (const auto sample : sampler_.next(batch, gen.mesh().along("data"))) {
      const float x = static_cast<float>(sample) / 1000;
      const float error = weights_[0] * x + weights_[1] - (3 * x + 1);
      sums_[0] += error * x / batch;
      sums_[1] += error / batch;
      sums_[2] += error * error / batch;
    }
    gen.group("data").all_reduce(sums_, stream_);
    const auto update = [&] {
      weights_[0] -= 0.5F * sums_[0];
      weights_[1] -= 0.5F * sums_[1];
    };
    gen.commit(stream_, update, {.loss = sums_[2]});
  }

  std::array<float, 2> weights_{};
  std::array<float, 3> sums_{};  // The gradient, and the loss.
  stint::sampler sampler_{/*samples=*/1000, /*seed=*/1};
  stint::cpu::stream stream_;
};
