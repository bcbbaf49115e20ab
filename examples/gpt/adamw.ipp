#pragma once

#include <algorithm>
#include <cmath>
#include <span>

#include "adamw.hpp"
#include "layers.hpp"

namespace gpt {

template <class Engine>
adamw<Engine>::adamw(Engine& engine, const model<Engine>& target, const recipe& settings)
    : engine_{&engine},
      model_{&target},
      recipe_{settings},
      first_moments_{engine.device(), target.parameter_count()},
      second_moments_{engine.device(), target.parameter_count()},
      norm_parts_{engine.device(), parts_for(target.parameter_count())} {
  for (float* moments : {first_moments_.data(), second_moments_.data()}) {
    engine.for_each(target.parameter_count(), kernels::clear<float>{moments});
  }
  engine.stream().synchronize();
}

template <class Engine>
void adamw<Engine>::add_to(stint::state& whole) {
  for (const auto& each : model_->parameters()) {
    const auto part_of = [&](stint::view all) { return all.slice(each.offset, each.count); };
    whole.add("optimizer.exp_avg." + each.name, part_of(first_moments_), {.shape = each.shape});
    whole.add("optimizer.exp_avg_sq." + each.name, part_of(second_moments_), {.shape = each.shape});
  }
  whole.add_small("optimizer.updates", updates_);
}

template <class Engine>
void adamw<Engine>::add_squared_norm(double* total) {
  const float* all = model_->parameters().back().gradient;
  add_up(*engine_, model_->parameter_count(), kernels::product<float>{all, all}, norm_parts_.data(),
         total);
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
    rates.shrink = each.shape.size() > 1 ? 1 - rate * recipe_.weight_decay : 1;
    engine_->for_each(each.count,
                      kernels::adamw_step<typename Engine::real>{
                          rates, each.gradient, first_moments_.data() + each.offset,
                          second_moments_.data() + each.offset, each.value, each.operand});
  }
}

}  // namespace gpt
