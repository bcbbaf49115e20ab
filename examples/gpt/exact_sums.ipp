#pragma once

#include "exact_sums.hpp"
#include "kernels.hpp"

namespace gpt {

template <class T>
struct add_encoded {
  stint::fixed_point format;
  const T* terms;
  std::int64_t* sums;
  STINT_HOST_DEVICE void operator()(std::size_t i) const { sums[i] += format.encode(terms[i]); }
};

template <class T>
struct decode {
  stint::fixed_point format;
  const std::int64_t* sums;
  T* values;
  STINT_HOST_DEVICE void operator()(std::size_t i) const { values[i] = T(format.decode(sums[i])); }
};

template <class Engine>
exact_sums<Engine>::exact_sums(Engine& engine, model<Engine>& target)
    : engine_{&engine},
      model_{&target},
      sample_loss_{engine.device(), 1},
      loss_{engine.device(), 1},
      gradient_{engine.device(), target.gradients().size()} {}

template <class Engine>
stint::fixed_point exact_sums<Engine>::loss_format() const {
  return {samples_, bound * static_cast<double>(model_->shape().context)};
}

template <class Engine>
stint::fixed_point exact_sums<Engine>::gradient_format() const {
  return {samples_, bound / static_cast<double>(samples_)};
}

template <class Engine>
void exact_sums<Engine>::clear(std::int64_t samples) {
  samples_ = samples;
  for (const auto* sums : {&loss_, &gradient_}) {
    engine_->for_each(sums->size(), kernels::clear<std::int64_t>{sums->data()});
  }
}

template <class Engine>
void exact_sums<Engine>::forward(const batch& sample, float scale) {
  engine_->for_each(1, kernels::clear<double>{sample_loss_.data()});
  model_->forward(sample, sample_loss_.data(), scale);
  engine_->for_each(1, add_encoded<double>{loss_format(), sample_loss_.data(), loss_.data()});
}

template <class Engine>
void exact_sums<Engine>::add_loss(const batch& sample) {
  forward(sample, 0);
}

template <class Engine>
void exact_sums<Engine>::add_loss_and_gradient(const batch& sample) {
  forward(sample, static_cast<float>(1 / (double(samples_) * double(sample.length))));
  model_->backward([](std::size_t /*index*/) {});
  engine_->for_each(
      gradient_.size(),
      add_encoded<float>{gradient_format(), model_->gradients().data(), gradient_.data()});
}

template <class Engine>
// NOLINTNEXTLINE(readability-non-const-parameter): a kernel writes to it.
void exact_sums<Engine>::decode_loss(double* total) {
  engine_->for_each(1, decode<double>{loss_format(), loss_.data(), total});
}

template <class Engine>
void exact_sums<Engine>::decode_gradient(stretch mine) {
  engine_->for_each(mine.count, decode<float>{gradient_format(), gradient_.data() + mine.first,
                                              model_->gradients().data() + mine.first});
}

}  // namespace gpt
