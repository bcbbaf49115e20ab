#include "adamw.hpp"

#include <algorithm>
#include <cmath>
#include <numbers>

namespace gpt {

double recipe::rate_at(std::int64_t step) const {
  const auto ratio = [](std::int64_t a, std::int64_t b) { return double(a) / double(b); };
  if (step < warm_up_steps) return peak_rate * ratio(step + 1, warm_up_steps + 1);
  const double progress = ratio(step - warm_up_steps, steps - warm_up_steps);
  return std::lerp(final_rate, peak_rate, (1 + std::cos(std::numbers::pi * progress)) / 2);
}

adamw::adamw(const model& target, const recipe& settings)
    : model_{&target},
      recipe_{settings},
      first_moments_(target.parameter_count()),
      second_moments_(target.parameter_count()) {}

void adamw::add_to(stint::state& whole) {
  for (const auto& each : model_->tensors()) {
    const auto part_of = [&](floats all) { return all.subspan(each.offset, each.value.size()); };
    whole.add("optimizer.exp_avg." + each.name, part_of(first_moments_), {.shape = each.shape});
    whole.add("optimizer.exp_avg_sq." + each.name, part_of(second_moments_), {.shape = each.shape});
  }
  whole.add_small("optimizer.updates", updates_);
}

float adamw::gradient_norm() const {
  float total = 0;
  for (const auto& each : model_->tensors()) {
    const float* gradient = each.gradient.data();
    float squares = 0;
#pragma omp simd reduction(+ : squares)
    for (std::size_t i = 0; i < each.gradient.size(); ++i) squares += gradient[i] * gradient[i];
    total += squares;
  }
  return std::sqrt(total);
}

void adamw::update(std::int64_t step, float norm) {
  const auto count = static_cast<float>(++updates_);
  const float beta_1 = recipe_.beta_1;
  const float beta_2 = recipe_.beta_2;
  const auto rate = static_cast<float>(recipe_.rate_at(step));
  const float clip = std::min(1.0F, recipe_.largest_norm / (norm + 1e-6F));
  const float stride = rate / (1 - std::pow(beta_1, count));
  const float unbias = 1 / (1 - std::pow(beta_2, count));
  for (const auto& each : model_->tensors()) {
    const float shrink = each.shape.size() > 1 ? 1 - rate * recipe_.weight_decay : 1;
    float* value = each.value.data();
    const float* gradient = each.gradient.data();
    float* m = &first_moments_[each.offset];
    float* v = &second_moments_[each.offset];
#pragma omp simd
    for (std::size_t i = 0; i < each.value.size(); ++i) {
      // Vanishing gradients would fill the moments with subnormal numbers, which are slow.
      const float g = gradient[i] * clip + 1e-18F;
      m[i] = beta_1 * m[i] + (1 - beta_1) * g;
      v[i] = beta_2 * v[i] + (1 - beta_2) * g * g;
      value[i] = value[i] * shrink - stride * m[i] / (std::sqrt(v[i] * unbias) + 1e-8F);
    }
  }
}

}  // namespace gpt
