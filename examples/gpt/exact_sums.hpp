#pragma once

#include <cstdint>

#include <stint/comm/fixed_point.hpp>

#include "model.hpp"

namespace gpt {

/// A batch's loss and gradient, with bits that do not depend on which rank had which sample.
///
/// Samples pass through the model one by one, so that every product has one shape, and their
/// results are added in fixed point. Each engine's source file compiles it, from exact_sums.ipp.
template <class Engine>
class exact_sums {
 public:
  /// Sums are sure to hold a sample's mean loss, and each element of its gradient, up to this. From
  /// twice as much on, they are NaN.
  static constexpr double bound = 256;

  exact_sums(Engine& engine, model<Engine>& target);

  /// Begins sums over that many samples, those of all ranks together.
  void clear(std::int64_t samples);

  /// As the model's `forward`, for one sample.
  void add_loss(const batch& sample);

  /// Also adds the sample's part of the gradient of the mean loss.
  void add_loss_and_gradient(const batch& sample);

  /// Integers, to be summed over the ranks.
  stint::view loss() const { return loss_; }
  stint::view gradient() const { return gradient_; }

  /// Sets `total`, on the device, to the summed loss.
  void decode_loss(double* total);

  /// Sets that stretch of the model's gradients.
  void decode_gradient(stretch mine);

 private:
  void forward(const batch& sample, float scale);
  stint::fixed_point loss_format() const;
  stint::fixed_point gradient_format() const;

  Engine* engine_;
  model<Engine>* model_;
  std::int64_t samples_ = 1;
  stint::buffer<double> sample_loss_;
  stint::buffer<std::int64_t> loss_;
  stint::buffer<std::int64_t> gradient_;
};

}  // namespace gpt
