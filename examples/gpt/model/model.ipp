#pragma once

#include <algorithm>
#include <numeric>
#include <span>

#include "gpt/model/experts.hpp"
#include "gpt/model/layers.hpp"
#include "gpt/model/model.hpp"

namespace gpt {

/// A counting sort. Fills `rows` with the positions of `inputs`, grouped by token and rising within
/// a group, and `first` with where each token's group begins. Its last element is the end.
inline void group_by_token(std::span<const std::int32_t> inputs, std::span<std::int32_t> rows,
                           std::span<std::int32_t> first) {
  std::ranges::fill(first, 0);
  for (const auto token : inputs) ++first[std::size_t(token)];
  std::partial_sum(first.begin(), first.end(), first.begin());
  for (auto row = inputs.size(); row-- > 0;) {
    rows[std::size_t(--first[std::size_t(inputs[row])])] = static_cast<std::int32_t>(row);
  }
}

/// Points layers at a unit's weights, which come in the order of `parameters_of`.
template <class Real>
class weight_reader {
 public:
  explicit weight_reader(const stint::gathered_unit& unit) : unit_{&unit} {}

  void operator()(auto&... layers) { (read(layers), ...); }

 private:
  void read(weights<Real>& next) {
    const auto values = unit_->weights(index_);
    next = {elements_of<Real>(values), elements_of<float>(unit_->gradient(index_)), values.count()};
    ++index_;
  }

  void read(linear<Real>& next) { (*this)(next.weight, next.bias); }
  void read(layer_norm<Real>& next) { (*this)(next.gain, next.bias); }

  const stint::gathered_unit* unit_;
  std::size_t index_ = 0;
};

/// One micro-batch, with what its backward pass needs.
template <class Engine>
struct model<Engine>::slot {
  /// Its inputs, its targets and its rows grouped by input, each at a multiple of `most_rows`, and
  /// then where each token's group begins.
  mirrored<typename Engine::device_type, std::int32_t> text;
  std::size_t most_rows;
  std::size_t rows = 0;
  std::size_t length = 0;
  bool has_targets = false;
  float scale = 0;

  weights<real> tokens{};  ///< Also the output projection.
  weights<real> positions{};
  std::vector<block<real>> blocks{};
  std::vector<mixture<real>> mixtures{};
  layer_norm<real> final_norm{};
  real* dlogits = nullptr;

  std::int32_t* text_at(std::size_t section) const { return text.data() + section * most_rows; }
  block<real>& block_of(part which) { return blocks[which.layer % blocks.size()]; }
  mixture<real>& mixture_of(part which) { return mixtures[which.layer % mixtures.size()]; }

  void take_weights(part which, const stint::gathered_unit& unit) {
    weight_reader<real> read{unit};
    if (which.what == part::experts)
      return read(mixture_of(which).expand, mixture_of(which).contract);
    if (which.what != part::block) return read(tokens, positions, final_norm);
    auto& b = block_of(which);
    read(b.norm_1, b.attend, b.mix, b.norm_2);
    mixtures.empty() ? read(b.expand, b.contract) : read(mixture_of(which).router);
  }
};

template <class Engine>
model<Engine>::model(Engine& engine, const architecture& shape, tensor_split split)
    : engine_{&engine}, shape_{shape}, split_{split} {}

template <class Engine>
model<Engine>::~model() = default;

template <class Engine>
void model<Engine>::join(communicator* tensor_group,
                         stint::expert_dispatch<communicator>* experts) {
  tensor_group_ = tensor_group;
  experts_ = experts;
}

template <class Engine>
template <class T>
void model<Engine>::give(T*& rows, std::size_t columns) {
  memory_.push_back(
      engine_->device().allocate(capacity_.sequences * shape_.context * columns * sizeof(T)));
  rows = reinterpret_cast<T*>(memory_.back().get());
}

template <class Engine>
void model<Engine>::reserve(const capacity& wanted) {
  stream().synchronize();
  if (std::exchange(capacity_, wanted) == wanted) return;
  slots_.clear();
  memory_.clear();
  const auto w = shape_.width;
  give(at_.residual, w);
  give(at_.dresidual, w);
  give(at_.narrow, w);
  give(at_.wide, 4 * w / split_.ranks);
  if (split_.ranks > 1) give(at_.partial, w);
  if (split_.ranks > 1 && split_.adds_in_rank_order) give(at_.all_partials, split_.ranks * w);
  give(at_.scores, shape_.context);
  give(at_.dscores, shape_.context);
  if (shape_.experts > 0) give(at_.dchoices, shape_.top_k() * w);
  if (shape_.experts > 0) give(at_.drouter, shape_.experts);
  if (wanted.has_head) give(at_.logits, shape_.vocabulary);
  give(at_.losses, 1);
  give(at_.loss_parts, 1);
  const auto rows = wanted.sequences * shape_.context;
  while (slots_.size() < wanted.slots) {
    slots_.push_back({{engine_->device(), 3 * rows + shape_.vocabulary + 1}, rows});
    fill(slots_.back());
  }
}

template <class Engine>
void model<Engine>::fill(slot& empty) {
  const auto w = shape_.width;
  const auto inner = w / split_.ranks;
  const auto give_norm = [&](layer_norm<real>& norm) {
    give(norm.unit, w);
    give(norm.inverse_deviation, 1);
    give(norm.output, w);
  };
  empty.blocks.resize(capacity_.blocks);
  empty.mixtures.resize(shape_.experts > 0 ? capacity_.blocks : 0);
  for (auto& b : empty.blocks) {
    b.attend.sections = split_.ranks > 1 ? 3 : 1;
    give_norm(b.norm_1);
    give(b.qkv, 3 * inner);
    give(b.probabilities, shape_.heads / split_.ranks * shape_.context);
    give(b.attended, inner);
    give_norm(b.norm_2);
    if (shape_.experts > 0) continue;
    give(b.hidden, 4 * inner);
    give(b.slope, 4 * inner);
  }
  for (auto& m : empty.mixtures) {
    give(m.probabilities, shape_.experts);
    give(m.dprobabilities, shape_.experts);
    give(m.choices, shape_.top_k());
    give(m.results, shape_.top_k() * w);
  }
  if (!capacity_.has_head) return;
  give_norm(empty.final_norm);
  give(empty.dlogits, shape_.vocabulary);
}

template <class Engine>
layers<Engine> model<Engine>::dense() const {
  return {*engine_, tensor_group_, shape_, at_, now_->rows, now_->length};
}

template <class Engine>
expert_layers<Engine> model<Engine>::sparse() const {
  return {*engine_, *experts_, shape_, at_, now_->rows, now_->length};
}

template <class Engine>
std::size_t model<Engine>::residual_bytes() const {
  return now_->rows * shape_.width * sizeof(float);
}

template <class Engine>
void model<Engine>::begin_forward(std::size_t index, const batch& text, float scale,
                                  stint::const_view residual) {
  now_ = &slots_.at(index);
  const auto most = now_->most_rows;
  const auto rows = now_->rows = text.inputs.size();
  if (rows > most) throw stint::config_error{"the batch is larger than what was reserved"};
  now_->length = text.length;
  now_->has_targets = !text.targets.empty();
  now_->scale = scale;
  if (rows == 0) return;
  now_->text.write(stream(), [&](std::span<std::int32_t> to) {
    std::ranges::copy(text.inputs, to.data());
    std::ranges::copy(text.targets, to.data() + most);
    group_by_token(text.inputs, to.subspan(2 * most, rows), to.subspan(3 * most));
  });
  if (residual.count() > 0)
    device().copy(at_.residual, residual.data(), residual_bytes(), stream());
}

template <class Engine>
void model<Engine>::forward(part which, const stint::gathered_unit& unit) {
  now_->take_weights(which, unit);
  if (which.what == part::experts)
    return sparse().forward_experts(now_->mixture_of(which), now_->block_of(which).norm_2.output);
  if (now_->rows == 0) return;
  if (which.what == part::head) return forward_head();
  if (which.what == part::embedding) {
    return engine_->for_each_row(
        now_->rows,
        kernels::embed<real>{now_->text_at(0), now_->tokens.value, now_->positions.value,
                             shape_.width, now_->length, at_.residual});
  }
  const auto& b = now_->block_of(which);
  dense().forward_attention(b);
  if (shape_.experts == 0) return dense().forward_mlp(b);
  sparse().forward_router(now_->mixture_of(which), b.norm_2.output);
}

template <class Engine>
void model<Engine>::forward_head() {
  const auto pass = dense();
  pass.forward(now_->final_norm);
  engine_->multiply(pass.rows_of(now_->final_norm.output, shape_.width),
                    matrices<real>{now_->tokens.value, shape_.vocabulary, shape_.width}.t(),
                    pass.rows_of(at_.logits, shape_.vocabulary));
  if (!now_->has_targets) return;
  engine_->for_each_row(
      now_->rows, kernels::cross_entropy<real>{at_.logits, now_->text_at(1), shape_.vocabulary,
                                               now_->scale, at_.losses, now_->dlogits});
}

template <class Engine>
void model<Engine>::begin_backward(std::size_t index, stint::const_view gradient) {
  now_ = &slots_.at(index);
  if (gradient.count() == 0 || now_->rows == 0) return;
  device().copy(at_.residual, gradient.data(), residual_bytes(), stream());
  engine_->for_each(now_->rows * shape_.width, kernels::narrow<real>{at_.residual, at_.dresidual});
}

template <class Engine>
void model<Engine>::backward(part which, const stint::gathered_unit& unit) {
  now_->take_weights(which, unit);
  if (which.what == part::experts) return sparse().backward_experts(now_->mixture_of(which));
  if (now_->rows == 0) return;
  if (which.what == part::head) return backward_head();
  if (which.what == part::embedding) return backward_embedding();
  const auto& b = now_->block_of(which);
  if (shape_.experts == 0) {
    dense().backward_mlp(b);
  } else {
    sparse().backward_router(now_->mixture_of(which), b.norm_2.output, now_->scale);
  }
  dense().backward_attention(b);
}

template <class Engine>
void model<Engine>::backward_into_result(part which, stint::gathered_unit unit) {
  if (term_of_result_.size() < result_->size()) {
    stream().synchronize();
    term_of_result_ = {device(), result_->size()};
  }
  const std::span term{term_of_result_.data(), unit.all_weights.count()};
  unit.all_gradients = term;
  clear(term);
  backward(which, unit);
  engine_->for_each(term.size(), kernels::add{term.data(), result_->data()});
}

template <class Engine>
void model<Engine>::clear_result(std::size_t count) {
  if (!result_ || result_->size() != count) {
    stream().synchronize();
    result_.emplace(device(), count);
  }
  clear({result_->data(), count});
}

template <class Engine>
void model<Engine>::clear(std::span<float> values) {
  engine_->for_each(values.size(), kernels::clear<float>{values.data()});
}

template <class Engine>
void model<Engine>::backward_head() {
  const auto w = shape_.width;
  const auto pass = dense();
  const auto dlogits = pass.rows_of(now_->dlogits, shape_.vocabulary);
  engine_->multiply(dlogits, matrices<real>{now_->tokens.value, shape_.vocabulary, w},
                    pass.rows_of(at_.narrow, w));
  engine_->multiply(dlogits.t(), pass.rows_of(now_->final_norm.output, w),
                    matrices<float>{now_->tokens.gradient, shape_.vocabulary, w});
  clear({at_.residual, now_->rows * w});
  pass.backward(now_->final_norm, at_.narrow);
}

/// Adds to the tokens' gradient, since the head may have set it.
template <class Engine>
void model<Engine>::backward_embedding() {
  const auto w = shape_.width;
  engine_->sum_columns(now_->rows / now_->length, now_->length * w,
                       kernels::element<float>{at_.residual}, now_->positions.gradient);
  const kernels::embed_backward scatter{now_->text_at(2), now_->text_at(3), at_.residual, w,
                                        now_->tokens.gradient};
  engine_->for_each_row(shape_.vocabulary * scatter.strips(), scatter);
}

template <class Engine>
void model<Engine>::end_pass(stint::view out) {
  if (out.count() > 0 && now_->rows > 0)
    device().copy(out.data(), at_.residual, residual_bytes(), stream());
}

template <class Engine>
void model<Engine>::add_loss_to(double* total) {
  if (now_->rows == 0) return;
  add_up(*engine_, now_->rows, kernels::element<float>{at_.losses}, at_.loss_parts, total);
}

template <class Engine>
void model<Engine>::copy_logits_to_result(std::size_t first) {
  if (now_->rows == 0) return;
  device().copy(result_->data(), at_.logits + first * shape_.vocabulary, result_->view().bytes(),
                stream());
}

}  // namespace gpt
