#pragma once

#include <stint/comm/fixed_point.hpp>

#include "gpt/batch_sums.hpp"
#include "gpt/model/kernels.hpp"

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

/// --exact: a loss and a gradient whose bits do not depend on which rank had which sequence.
/// Sequences pass through the model one by one, so that every matrix product has one shape. Their
/// results are added as fixed-point integers, which give the same sum in any order.
template <class Engine>
class exact_sums final : public batch_sums<Engine> {
  using base = batch_sums<Engine>;
  using base::engine_, base::model_, base::partition_;
  using communicator = typename Engine::communicator;

 public:
  using base::base;

  void reserve(std::size_t /*sequences*/) override { model_->reserve(1); }

  void clear(std::int64_t sequences) override {
    base::clear(sequences);
    loss_format_ = {sequences, bound * double(model_->shape().context)};
    gradient_format_ = {sequences, bound / double(sequences)};
    engine_->for_each(1, kernels::clear<std::int64_t>{loss_.data()});
    engine_->for_each(gradient_.size(), kernels::clear<std::int64_t>{gradient_.data()});
  }

  void forward(const batch& text) override {
    for (std::size_t i = 0; i < text.sequences(); ++i) add_loss(text.sequence(i), 0);
  }

  void forward_backward(const batch& text, stint::reducer<communicator>* reducer) override {
    const add_encoded<float> add{gradient_format_, model_->gradients().data(), gradient_.data()};
    for (std::size_t i = 0; i < text.sequences(); ++i) {
      add_loss(text.sequence(i), static_cast<float>(1 / base::tokens_));
      model_->backward([](std::size_t /*index*/) {});
      engine_->for_each(gradient_.size(), add);
    }
    if (!reducer) decode_gradient({0, gradient_.size()});
  }

  void reduce_gradient(communicator& data_group, stint::reducer<communicator>& /*idle*/) override {
    partition_->reduce(gradient_, data_group, base::stream());
    decode_gradient(partition_->mine());
  }

  stint::view loss() const override { return loss_; }

  loss_and_norm read() override {
    engine_->for_each(1, decode<double>{loss_format_, loss_.data(), base::loss_total()});
    return base::read();
  }

 private:
  /// The sums hold a sequence's mean loss, and each element of its gradient, up to this bound. From
  /// twice the bound on, they are NaN.
  static constexpr double bound = 256;

  void add_loss(const batch& sequence, float scale) {
    engine_->for_each(1, kernels::clear<double>{one_loss_.data()});
    model_->forward(sequence, one_loss_.data(), scale);
    engine_->for_each(1, add_encoded<double>{loss_format_, one_loss_.data(), loss_.data()});
  }

  void decode_gradient(range some) {
    engine_->for_each(some.count, decode<float>{gradient_format_, gradient_.data() + some.first,
                                                model_->gradients().data() + some.first});
  }

  stint::fixed_point loss_format_{1, bound};
  stint::fixed_point gradient_format_{1, bound};
  stint::buffer<double> one_loss_{engine_->device(), 1};
  stint::buffer<std::int64_t> loss_{engine_->device(), 1};
  stint::buffer<std::int64_t> gradient_{engine_->device(), model_->gradients().size()};
};

template <class Engine>
std::unique_ptr<batch_sums<Engine>> make_exact_sums(Engine& engine, model<Engine>& target,
                                                    const partition& shares) {
  return std::make_unique<exact_sums<Engine>>(engine, target, shares);
}

}  // namespace gpt
