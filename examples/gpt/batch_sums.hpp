#pragma once

#include <memory>

#include <stint/comm/reducer.hpp>

#include "gpt/features/zero.hpp"

namespace gpt {

struct loss_and_norm {
  double loss = 0;  ///< The mean over the batch's tokens.
  float norm = 0;
};

/// Adds up a batch's loss, gradient and norm: over this rank's sequences, and then over the ranks.
/// Calls queue work on the engine's stream. This class adds in floating point, and `exact_sums`
/// overrides it for --exact.
template <class Engine>
class batch_sums {
 public:
  using communicator = typename Engine::communicator;

  batch_sums(Engine& engine, model<Engine>& target, const partition& shares)
      : engine_{&engine}, model_{&target}, partition_{&shares} {}
  virtual ~batch_sums() = default;

  /// Makes room in the model for calls with up to that many sequences.
  virtual void reserve(std::size_t sequences) { model_->reserve(sequences); }

  /// Begins a batch of that many sequences, counted over all ranks. Each rank divides by the whole
  /// batch's tokens, so a sum over the ranks is a mean, however unevenly they share the batch.
  virtual void clear(std::int64_t sequences) {
    tokens_ = double(sequences) * double(model_->shape().context);
    totals_.write(stream(), [](std::span<double> both) { both[0] = both[1] = 0; });
  }

  /// Adds the loss of `text` to `loss()`.
  virtual void forward(const batch& text) { model_->forward(text, loss_total()); }

  /// Also finds the gradient. With a `reducer`, `reduce_gradient` must follow. Without one, the
  /// model is left with the gradient of this rank's sequences alone.
  virtual void forward_backward(const batch& text, stint::reducer<communicator>* reducer) {
    model_->forward(text, loss_total(), static_cast<float>(1 / tokens_));
    model_->backward([&](std::size_t index) {
      if (reducer && !partition_->is_divided()) reducer->ready(index, stream());
    });
  }

  /// Leaves the whole batch's gradient in the range of the model that this rank owns.
  virtual void reduce_gradient(communicator& data_group, stint::reducer<communicator>& reducer) {
    if (!partition_->is_divided()) return reducer.finish(stream());
    partition_->reduce(model_->gradients(), data_group, stream());
  }

  /// This rank's term of the loss, for the caller to all-reduce.
  virtual stint::view loss() const { return totals_.view().slice(0, 1); }

  /// Finds the norm of the reduced gradient, whose pieces may lie on several ranks.
  void reduce_norm(communicator& data_group) {
    const auto parts = norm_.find_parts(partition_->mine());
    if (partition_->is_divided()) data_group.all_reduce(parts, stream());
    if (model_->tensor_group()) model_->tensor_group()->all_reduce(parts, stream());
    norm_.add_parts_to(totals_.data() + 1);
  }

  /// Finds the norm of the gradient that this rank holds, without any other rank.
  void find_local_norm() {
    norm_.find_parts({0, model_->values().size()});
    norm_.add_parts_to(totals_.data() + 1);
  }

  /// Waits for the stream, and copies both results to the host.
  virtual loss_and_norm read() {
    const auto both = totals_.read(stream());
    return {both[0] / tokens_, static_cast<float>(std::sqrt(both[1]))};
  }

 protected:
  auto& stream() { return engine_->stream(); }
  double* loss_total() { return totals_.data(); }

  Engine* engine_;
  model<Engine>* model_;
  const partition* partition_;
  double tokens_ = 1;

 private:
  gradient_norm<Engine> norm_{*engine_, *model_};
  /// The summed loss, and the square of the norm.
  mirrored<typename Engine::device_type, double> totals_{engine_->device(), 2};
};

/// The sums for --exact. Each engine's source file compiles them, from features/exact_sums.hpp.
template <class Engine>
std::unique_ptr<batch_sums<Engine>> make_exact_sums(Engine& engine, model<Engine>& target,
                                                    const partition& shares);

}  // namespace gpt
