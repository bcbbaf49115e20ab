#pragma once

#include "gpt/batch_sums.hpp"
#include "gpt/corpus.hpp"

namespace gpt {

/// Finds a rank that computes wrongly. In both checks, several data ranks compute the gradient of
/// the same sequences, each on its own. stint compares the results and finds the odd rank.
template <class Engine>
class corruption_checks {
  using generation = stint::generation<typename Engine::communicator>;

 public:
  corruption_checks(const settings& given, corpus& text, model<Engine>& target,
                    batch_sums<Engine>& sums)
      : settings_{&given}, corpus_{&text}, model_{&target}, sums_{&sums} {}

  /// --cross-check-every: all data ranks compute one sequence of the batch, each time another.
  void cross_check(generation& gen) {
    const auto sequences = static_cast<int>(settings_->batch);
    const auto turn = gen.step() / settings_->cross_check_every;
    compute_alone(gen, {static_cast<int>(turn % sequences), sequences});
    gen.cross_check(model_->gradients(), model_->stream());
  }

  /// Finds why the summed gradient is not finite. Throws `regroup` if a rank is the cause, returns
  /// false if the batch is, and returns true if the fault did not recur: compute the step again.
  bool blame_non_finite(generation& gen) {
    return gen.blame_non_finite(gen.mesh().along("data"), [&](stint::position share) {
      return stint::is_finite(compute_alone(gen, share).norm);
    });
  }

 private:
  /// Leaves in the model the gradient of any share of this step's batch.
  loss_and_norm compute_alone(generation& gen, stint::position share) {
    const batch text = corpus_->share_of_last_batch(gen, share);
    sums_->clear(settings_->batch);
    sums_->forward_backward(text, nullptr);
    sums_->find_local_norm();
    model_->wait_for_tensor_group();
    return sums_->read();
  }

  const settings* settings_;
  corpus* corpus_;
  model<Engine>* model_;
  batch_sums<Engine>* sums_;
};

}  // namespace gpt
