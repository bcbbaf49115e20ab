#pragma once

#include <cstdint>

#include <stint/core/state.hpp>

#include "model.hpp"
#include "recipe.hpp"

namespace gpt {

/// Updates a stretch of the model, and keeps what training must not lose of it: master weights and
/// moments, all in fp32. Each engine's source file compiles it, from adamw.ipp.
template <class Engine>
class adamw {
 public:
  /// With `copies_weights` the master weights are its own, so the model's may be overwritten at
  /// any time. Otherwise they are the model's.
  adamw(Engine& engine, const model<Engine>& target, const recipe& settings,
        bool copies_weights = false);

  /// Waits for the stream, and takes charge of `mine`. If that is a change, its arrays are new.
  void own(stretch mine);

  stretch owned() const { return mine_; }
  stint::view weights() const { return {weights_, mine_.count, stint::dtype::f32}; }
  stint::view first_moments() const { return first_moments_; }
  stint::view second_moments() const { return second_moments_; }
  void add_counter_to(stint::state& whole) { whole.add_small("optimizer.updates", updates_); }

  /// Starts from the model's weights, with no momentum.
  void initialise();

  /// Clips by `norm`.
  void update(std::int64_t step, float norm);

  /// Gives the model its stretch of the master weights.
  void publish_weights();

 private:
  Engine* engine_;
  const model<Engine>* model_;
  recipe recipe_;
  bool copies_weights_;
  stretch mine_;
  float* weights_ = nullptr;
  stint::buffer<float> weight_copies_{nullptr, 0};
  stint::buffer<float> first_moments_{nullptr, 0};
  stint::buffer<float> second_moments_{nullptr, 0};
  std::int64_t updates_ = 0;  ///< Fewer than the steps, if some were skipped.
};

}  // namespace gpt
