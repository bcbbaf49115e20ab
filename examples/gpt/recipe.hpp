#pragma once

#include <cmath>
#include <cstdint>
#include <numbers>

namespace gpt {

/// The defaults are nanoGPT's recipe for small models.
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

}  // namespace gpt
