#pragma once

#include <algorithm>

#include "gpt/corpus.hpp"

namespace gpt {

/// Finds a rank that computes wrongly. In both checks, several data ranks compute the gradient of
/// the same sequences, each on its own. stint compares the results and finds the odd rank.
template <class Generation, class Model>
class corruption_checks {
 public:
  corruption_checks(Generation& gen, Model& network, const corpus& text, const settings& given)
      : gen_{&gen}, network_{&network}, corpus_{&text}, settings_{&given} {}

  /// --cross-check-every: all data ranks compute one sequence of the batch, each time another.
  void cross_check(auto& stream) const {
    const auto sequences = static_cast<int>(settings_->batch);
    const auto turn = gen_->step() / settings_->cross_check_every;
    gen_->cross_check(gradient_of({static_cast<int>(turn % sequences), sequences}).view(), stream);
  }

  /// Finds why the summed gradient is not finite. Throws `regroup` if a rank is the cause, returns
  /// false if the batch is, and returns true if the fault did not recur: compute the step again.
  bool blame_non_finite(auto& stream) const {
    return gen_->blame_non_finite(gen_->mesh().along("data"), [&](stint::position share) {
      return std::ranges::all_of(gradient_of(share).read(stream), stint::is_finite);
    });
  }

 private:
  /// Of any share of this step's batch.
  auto& gradient_of(stint::position share) const {
    return network_->local_gradient(corpus_->share_of_last_batch(*gen_, share),
                                    settings_->weight_of_token());
  }

  Generation* gen_;
  Model* network_;
  const corpus* corpus_;
  const settings* settings_;
};

}  // namespace gpt
