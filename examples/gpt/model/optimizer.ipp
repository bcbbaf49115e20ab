#pragma once

#include "gpt/model/kernels.hpp"
#include "gpt/model/optimizer.hpp"

namespace gpt {

template <class Engine>
adamw<Engine>::adamw(Engine& engine, const model<Engine>& target, const recipe& settings,
                     bool copies_weights)
    : engine_{&engine}, model_{&target}, recipe_{settings}, copies_weights_{copies_weights} {}

template <class Engine>
void adamw<Engine>::own(range mine) {
  engine_->stream().synchronize();
  if (mine == mine_) return;
  const auto renew = [&](stint::buffer<float>& array) {
    array = {nullptr, 0};  // First, so that the old and the new need not both fit.
    array = {engine_->device(), mine.count};
    return array.data();
  };
  renew(first_moments_);
  renew(second_moments_);
  weights_ = copies_weights_ ? renew(weight_copies_) : model_->values().data() + mine.first;
  mine_ = mine;
}

template <class Engine>
void adamw<Engine>::initialise() {
  for (float* moments : {first_moments_.data(), second_moments_.data()}) {
    engine_->for_each(mine_.count, kernels::clear<float>{moments});
  }
  if (!copies_weights_) return;
  engine_->device().copy(weights_, model_->values().data() + mine_.first, weights().bytes(),
                         engine_->stream());
}

template <class Engine>
void adamw<Engine>::update(std::int64_t step, float norm) {
  const auto count = static_cast<float>(++updates_);
  const auto rate = static_cast<float>(recipe_.rate_at(step));
  kernels::adamw_rates rates{.beta_1 = recipe_.beta_1,
                             .beta_2 = recipe_.beta_2,
                             .clip = std::min(1.0F, recipe_.largest_norm / (norm + 1e-6F)),
                             .stride = rate / (1 - std::pow(recipe_.beta_1, count)),
                             .unbias = 1 / (1 - std::pow(recipe_.beta_2, count)),
                             .shrink = 1};
  for (const auto& each : model_->parameters()) {
    const auto some = mine_.within(each.elements());
    if (some.count == 0) continue;
    const auto here = some.first - mine_.first;
    const auto there = some.first - each.offset;
    rates.shrink = each.shape.size() > 1 ? 1 - rate * recipe_.weight_decay : 1;
    engine_->for_each(some.count,
                      kernels::adamw_step<typename Engine::real>{
                          rates, each.gradient + there, first_moments_.data() + here,
                          second_moments_.data() + here, weights_ + here, each.operand + there});
  }
}

template <class Engine>
void adamw<Engine>::publish_weights() {
  if (!copies_weights_) return;
  engine_->device().copy(model_->values().data() + mine_.first, weights_, weights().bytes(),
                         engine_->stream());
}

/// Adds to each granule's part the squares of those of its elements that lie in [begin, end).
struct add_squares {
  const float* x;
  std::size_t begin;
  std::size_t end;
  double* parts;

  std::size_t rows() const { return (end - 1) / granule + 1 - begin / granule; }

  STINT_HOST_DEVICE void operator()(auto team, std::size_t row) const {
    const auto index = begin / granule + row;
    const auto from = row == 0 ? begin : index * granule;
    const auto to = end < (index + 1) * granule ? end : (index + 1) * granule;
    const float sum = team.sum(to - from, kernels::product<float>{x + from, x + from});
    team.each(1, [&](std::size_t /*only*/) { parts[index] += sum; });
  }
};

template <class Engine>
gradient_norm<Engine>::gradient_norm(Engine& engine, const model<Engine>& target)
    : engine_{&engine},
      model_{&target},
      granules_{(target.values().size() - 1) / granule + 1},
      parts_{engine.device(), granules_ * target.tensor_ranks()} {}

template <class Engine>
stint::view gradient_norm<Engine>::find_parts(range mine) {
  const auto tensor_rank = static_cast<std::size_t>(model_->tensor_rank().index);
  engine_->for_each(parts_.size(), kernels::clear<double>{parts_.data()});
  const auto include = [&](range some) {
    if (some.count == 0) return;
    const add_squares kernel{model_->gradients().data(), some.first, some.end(),
                             parts_.data() + granules_ * tensor_rank};
    engine_->for_each_row(kernel.rows(), kernel);
  };
  if (tensor_rank == 0) {
    include(mine);
  } else {  // Tensor rank 0 has counted the parameters that all tensor ranks hold.
    for (const auto& each : model_->parameters()) {
      if (each.split.divides()) include(mine.within(each.elements()));
    }
  }
  return parts_;
}

template <class Engine>
// NOLINTNEXTLINE(readability-non-const-parameter): a kernel writes to it.
void gradient_norm<Engine>::add_parts_to(double* total) {
  engine_->for_each_row(1, kernels::add_parts{parts_.data(), parts_.size(), total});
}

}  // namespace gpt
