#pragma once

#include "gpt/model/kernels.hpp"
#include "gpt/model/optimizer.hpp"

namespace gpt {

template <class Engine>
void adamw<Engine>::update(stint::sharded_parameters<typename Engine::communicator>& parameters,
                           std::int64_t step, float norm) {
  const auto count = static_cast<float>(++updates_);
  const auto rate = static_cast<float>(recipe_.rate_at(step));
  kernels::adamw_rates rates{.beta_1 = recipe_.beta_1,
                             .beta_2 = recipe_.beta_2,
                             .clip = std::min(1.0F, recipe_.largest_norm / (norm + 1e-6F)),
                             .stride = rate / (1 - std::pow(recipe_.beta_1, count)),
                             .unbias = 1 / (1 - std::pow(recipe_.beta_2, count)),
                             .shrink = 1};
  parameters.update(engine_->stream(), [&](const stint::parameter_shard& shard) {
    const bool is_matrix = shard.where.shape.size() > 1 && !shard.name.ends_with(".bias");
    rates.shrink = is_matrix ? 1 - rate * recipe_.weight_decay : 1;
    engine_->for_each(
        shard.weights.size(),
        kernels::adamw_step{rates, shard.gradient.data(), shard.optimizer_state[0].data(),
                            shard.optimizer_state[1].data(), shard.weights.data()});
  });
}

}  // namespace gpt
