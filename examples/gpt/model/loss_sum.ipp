#pragma once

#include "gpt/model/kernels.hpp"
#include "gpt/model/loss_sum.hpp"

namespace gpt {

/// Moves a term into a fixed-point sum.
struct move_to_encoded {
  stint::fixed_point format;
  double* term;
  std::int64_t* sum;

  STINT_HOST_DEVICE void operator()(std::size_t /*only*/) const {
    *sum += format.encode(*term);
    *term = 0;
  }
};

struct decode {
  stint::fixed_point format;
  const std::int64_t* sum;
  double* value;
  STINT_HOST_DEVICE void operator()(std::size_t /*only*/) const { *value = format.decode(*sum); }
};

template <class Engine>
void loss_sum<Engine>::clear(std::int64_t sequences, std::size_t length) {
  tokens_ = double(sequences) * double(length);
  engine_->for_each(1, kernels::clear<double>{total_.data()});
  if (!is_exact_) return;
  format_ = {sequences, exact_bound * double(length)};
  engine_->for_each(1, kernels::clear<std::int64_t>{encoded_.data()});
}

template <class Engine>
void loss_sum<Engine>::add(model<Engine>& source) {
  source.add_loss_to(total_.data());
  if (is_exact_) engine_->for_each(1, move_to_encoded{format_, total_.data(), encoded_.data()});
}

template <class Engine>
void loss_sum<Engine>::keep_own_term() {
  if (is_exact_) return engine_->for_each(1, decode{format_, encoded_.data(), own_.data()});
  engine_->device().copy(own_.data(), total_.data(), sizeof(double), engine_->stream());
}

template <class Engine>
double loss_sum<Engine>::own_part() {
  return own_.read(engine_->stream())[0] / tokens_;
}

template <class Engine>
double loss_sum<Engine>::mean() {
  if (is_exact_) engine_->for_each(1, decode{format_, encoded_.data(), total_.data()});
  return total_.read(engine_->stream())[0] / tokens_;
}

}  // namespace gpt
