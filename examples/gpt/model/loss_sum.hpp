#pragma once

#include <cstdint>

#include <stint/comm/fixed_point.hpp>

#include "gpt/model/model.hpp"

namespace gpt {

/// With --exact, a sequence's mean loss and each element of its gradient fit up to this bound. From
/// twice the bound on, their sums are NaN.
inline constexpr double exact_bound = 256;

/// Adds up a batch's loss on the device. Each engine's source file compiles it, from loss_sum.ipp.
template <class Engine>
class loss_sum {
 public:
  /// If it `is_exact`, each term must be one sequence's. They are added as fixed-point integers,
  /// which give the same sum in any order.
  loss_sum(Engine& engine, bool is_exact) : engine_{&engine}, is_exact_{is_exact} {}

  /// Begins a batch of that many sequences, counted over all ranks.
  void clear(std::int64_t sequences, std::size_t length);

  /// Adds the loss of the micro-batch that has last passed the model's head.
  void add(model<Engine>& source);

  /// This rank's term, for the caller to all-reduce.
  stint::view term() const { return is_exact_ ? stint::view{encoded_} : total_.view(); }

  /// Copies this rank's term, before the all-reduce overwrites it.
  void keep_own_term();

  /// Waits for the stream, and gives the mean over the batch's tokens.
  double mean();

  /// Likewise gives the part of the mean that the kept term makes up.
  double own_part();

 private:
  Engine* engine_;
  bool is_exact_;
  double tokens_ = 1;
  stint::fixed_point format_{1, exact_bound};
  mirrored<typename Engine::device_type, double> total_{engine_->device(), 1};
  mirrored<typename Engine::device_type, double> own_{engine_->device(), 1};
  stint::buffer<std::int64_t> encoded_{engine_->device(), 1};
};

}  // namespace gpt
