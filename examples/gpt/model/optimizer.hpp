#pragma once

#include <cmath>
#include <numbers>

#include <stint/core/state.hpp>

#include "gpt/model/model.hpp"

// Each engine's source file compiles these classes, from optimizer.ipp.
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

/// AdamW for one range of the model's elements: all of them, or this rank's part under ZeRO. It
/// keeps what training must not lose of that range, the master weights and the moments, in fp32.
template <class Engine>
class adamw {
 public:
  /// With `copies_weights` the optimizer has master weights of its own, so the model's may be
  /// overwritten at any time. Otherwise the model's weights are the master weights.
  adamw(Engine& engine, const model<Engine>& target, const recipe& settings,
        bool copies_weights = false);

  /// Sets the range, after waiting for the stream. A changed range gets new, unset arrays.
  void own(range mine);

  range owned() const { return mine_; }
  stint::view weights() const { return {weights_, mine_.count, stint::dtype::f32}; }
  stint::view first_moments() const { return first_moments_; }
  stint::view second_moments() const { return second_moments_; }
  void add_counter_to(stint::state& whole) { whole.add_small("optimizer.updates", updates_); }

  /// Starts from the model's weights, with no momentum.
  void initialise();

  /// Takes one step from the model's gradients, clipped by their `norm`.
  void update(std::int64_t step, float norm);

  /// Gives the model its range of the master weights.
  void publish_weights();

 private:
  Engine* engine_;
  const model<Engine>* model_;
  recipe recipe_;
  bool copies_weights_;
  range mine_;
  float* weights_ = nullptr;
  stint::buffer<float> weight_copies_{nullptr, 0};
  stint::buffer<float> first_moments_{nullptr, 0};
  stint::buffer<float> second_moments_{nullptr, 0};
  std::int64_t updates_ = 0;  ///< Fewer than the steps, if some were skipped.
};

/// The norm of a gradient that several ranks hold in pieces. One rank sums each granule's squares,
/// and the granules are added in a fixed order, so the bits do not depend on the number of ranks.
template <class Engine>
class gradient_norm {
 public:
  gradient_norm(Engine& engine, const model<Engine>& target);

  /// Sums the granules of `mine`. All others are zero, so an all-reduce fills them in exactly.
  stint::view find_parts(range mine);

  /// Adds the norm's square to `total`, on the device.
  void add_parts_to(double* total);

 private:
  Engine* engine_;
  const model<Engine>* model_;
  std::size_t granules_;
  stint::buffer<double> parts_;  ///< `granules_` for each tensor rank.
};

}  // namespace gpt
