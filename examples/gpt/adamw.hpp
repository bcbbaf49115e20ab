#pragma once

#include <cstdint>
#include <vector>

#include <stint/core/state.hpp>

#include "model.hpp"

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
  double rate_at(std::int64_t step) const;
};

class adamw {
 public:
  adamw(const model& target, const recipe& settings);

  void add_to(stint::state& whole);

  float gradient_norm() const;

  /// Clips by the `norm` that `gradient_norm` gave.
  void update(std::int64_t step, float norm);

 private:
  const model* model_;
  recipe recipe_;
  std::vector<float> first_moments_;
  std::vector<float> second_moments_;
  std::int64_t updates_ = 0;  ///< Fewer than the steps, if some were skipped.
};

}  // namespace gpt
