#pragma once

#include "gpt/model/optimizer.hpp"

namespace gpt {

/// Adds this rank's weights and moments to stint's state, each as a piece of a whole tensor. The
/// tensors' names and shapes never change, so a run can resume with other ranks and flags.
template <class Engine>
class placement {
 public:
  placement(stint::state& whole, const model<Engine>& target, adamw<Engine>& optimizer, bool zero)
      : state_{&whole}, model_{&target}, optimizer_{&optimizer}, zero_{zero} {}

  /// Makes `mine` this rank's range, before `restore`. A piece that stays keeps its contents.
  void move_to(range mine) {
    const bool has_new_arrays = !is_placed_ || mine != optimizer_->owned();
    const bool has_new_shards = model_->tensor_rank() != tensor_rank_;
    optimizer_->own(mine);
    tensor_rank_ = model_->tensor_rank();
    is_placed_ = true;
    for (const auto& each : model_->parameters()) {
      if (!has_new_arrays && !(has_new_shards && each.split.divides())) continue;
      place("", each, optimizer_->weights());
      place("optimizer.exp_avg.", each, optimizer_->first_moments());
      place("optimizer.exp_avg_sq.", each, optimizer_->second_moments());
    }
  }

 private:
  void place(const std::string& prefix, const parameter<typename Engine::real>& each,
             stint::view array) {
    state_->remove(prefix + each.name);
    const auto mine = optimizer_->owned();
    const auto held = mine.within(each.elements());
    if (held.count == 0) return;

    stint::layout where{.shape = each.shape, .region = each.split.boxes(each.shape, tensor_rank_)};
    if (each.split.divides()) where.split_over.emplace_back("tensor");
    if (zero_) {
      where.split_over.emplace_back("data");
      where.slice = {std::int64_t(held.first - each.offset),
                     std::int64_t(held.end() - each.offset)};
    }
    state_->add(prefix + each.name, array.slice(held.first - mine.first, held.count), where);
  }

  stint::state* state_;
  const model<Engine>* model_;
  adamw<Engine>* optimizer_;
  bool zero_;
  bool is_placed_ = false;
  stint::position tensor_rank_;
};

}  // namespace gpt
