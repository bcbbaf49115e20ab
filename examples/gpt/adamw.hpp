#pragma once

#include <cstdint>

#include <stint/core/state.hpp>

#include "model.hpp"
#include "recipe.hpp"

namespace gpt {

/// Its moments are fp32, like the master weights. Each engine's source file compiles it, from
/// adamw.ipp.
template <class Engine>
class adamw {
 public:
  adamw(Engine& engine, const model<Engine>& target, const recipe& settings);

  void add_to(stint::state& whole);

  /// Adds the square of the gradient's norm to `total`, on the device.
  void add_squared_norm(double* total);

  /// Clips by `norm`.
  void update(std::int64_t step, float norm);

 private:
  Engine* engine_;
  const model<Engine>* model_;
  recipe recipe_;
  stint::buffer<float> first_moments_;
  stint::buffer<float> second_moments_;
  stint::buffer<double> norm_parts_;
  std::int64_t updates_ = 0;  ///< Fewer than the steps, if some were skipped.
};

}  // namespace gpt
