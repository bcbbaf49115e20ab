#pragma once

#include <cmath>
#include <cstdint>
#include <numbers>
#include <string>
#include <vector>

#include <stint/parallel/sharded_parameters.hpp>

namespace gpt {

/// The hyperparameters. The defaults are nanoGPT's for small models.
struct recipe {
  std::int64_t steps = 0;
  std::int64_t warm_up_steps = 100;
  double peak_rate = 1e-3;
  double final_rate = 1e-4;
  float beta_1 = 0.9F;
  float beta_2 = 0.99F;
  float weight_decay = 0.1F;  ///< Of matrices only.
  float largest_norm = 1;

  /// Linear warm-up, then cosine decay. Steps count from 0.
  double rate_at(std::int64_t step) const {
    const auto ratio = [](std::int64_t a, std::int64_t b) { return double(a) / double(b); };
    if (step < warm_up_steps) return peak_rate * ratio(step + 1, warm_up_steps + 1);
    const double progress = ratio(step - warm_up_steps, steps - warm_up_steps);
    return std::lerp(final_rate, peak_rate, (1 + std::cos(std::numbers::pi * progress)) / 2);
  }
};

/// AdamW for this rank's shards. Each engine's source file compiles it, from optimizer.ipp.
template <class Engine>
class adamw {
 public:
  /// What the moments are called in the state.
  static std::vector<std::string> moments() {
    return {"optimizer.exp_avg", "optimizer.exp_avg_sq"};
  }

  adamw(Engine& engine, const recipe& settings) : engine_{&engine}, recipe_{settings} {}

  void add_counter_to(stint::state& whole) { whole.add_small("optimizer.updates", updates_); }

  /// Takes one step from the parameters' gradients, clipped by their `norm`.
  void update(stint::sharded_parameters<typename Engine::communicator>& parameters,
              std::int64_t step, float norm);

 private:
  Engine* engine_;
  recipe recipe_;
  std::int64_t updates_ = 0;  ///< Fewer than the steps, if some were skipped.
};

}  // namespace gpt
