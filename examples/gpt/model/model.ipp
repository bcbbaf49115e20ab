#pragma once

#include <algorithm>
#include <cmath>
#include <concepts>
#include <numeric>
#include <random>
#include <span>

#include <stint/metrics/mfu.hpp>

#include "gpt/model/layers.hpp"
#include "gpt/model/model.hpp"

namespace gpt {

/// Counts the parameters that one of so many tensor ranks holds.
inline std::size_t count_parameters(const architecture& shape, std::size_t ranks = 1) {
  const auto w = shape.width;
  return (shape.vocabulary + shape.context + 2) * w +
         shape.layers * ((12 * w + 7) * w / ranks + 6 * w);
}

/// Draws a whole parameter, and appends the part that `rank` holds.
template <class Real>
void draw(const parameter<Real>& wanted, stint::position rank, std::mt19937_64& random,
          std::vector<float>& values) {
  const auto [mean, deviation] = wanted.initial;
  if (deviation == 0) return values.resize(values.size() + wanted.count, mean);
  const auto columns = wanted.shape[1];
  std::vector<float> whole(static_cast<std::size_t>(wanted.shape[0] * columns));
  std::normal_distribution<float> normal{mean, deviation};
  std::ranges::generate(whole, [&] { return normal(random); });
  for (const auto& [offsets, extents] : wanted.split.boxes(wanted.shape, rank)) {
    for (auto row = offsets[0]; row < offsets[0] + extents[0]; ++row) {
      const auto first = whole.begin() + row * columns + offsets[1];
      values.insert(values.end(), first, first + extents[1]);
    }
  }
}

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

template <class Engine>
model<Engine>::model(Engine& engine, const architecture& shape, tensor_split split)
    : engine_{&engine},
      shape_{shape},
      split_{split},
      values_{engine.device(), count_parameters(shape, split.ranks)},
      operands_{engine.device(), std::same_as<real, float> ? 0 : values_.size()},
      gradients_{engine.device(), values_.size()} {
  auto* operands = operands_.data();
  if constexpr (std::same_as<real, float>) operands = values_.data();
  std::size_t at = 0;
  const auto take = [&](const std::string& name, const stint::dims& extents, distribution initial,
                        cut how = {}) {
    auto count = static_cast<std::size_t>(extents[0] * (extents.size() > 1 ? extents[1] : 1));
    if (split.ranks == 1) how = {};
    if (how.divides()) count /= split.ranks;
    parameters_.push_back({name, extents, initial, how, at, count, values_.data() + at,
                           operands + at, gradients_.data() + at});
    at += count;
    return parameters_.back();
  };

  const auto w = static_cast<std::int64_t>(shape.width);
  constexpr distribution usual{0, 0.02F};
  const distribution into_residual{0, usual.deviation / std::sqrt(2 * float(shape.layers))};
  const auto fan_out = [&](const std::string& name, std::int64_t outputs, std::size_t sections) {
    return linear<real>{take(name + ".weight", {w, outputs}, usual, {1, sections}),
                        take(name + ".bias", {outputs}, {}, {0, sections})};
  };
  const auto fan_in = [&](const std::string& name, std::int64_t inputs) {
    return linear<real>{take(name + ".weight", {inputs, w}, into_residual, {0, 1}),
                        take(name + ".bias", {w}, {})};
  };
  const auto norm = [&](const std::string& name) {
    return layer_norm<real>{take(name + ".weight", {w}, {.mean = 1}),
                            take(name + ".bias", {w}, {})};
  };

  tokens_ = take("wte.weight", {static_cast<std::int64_t>(shape.vocabulary), w}, usual);
  positions_ = take("wpe.weight", {static_cast<std::int64_t>(shape.context), w}, usual);
  for (std::size_t layer = 0; layer < shape.layers; ++layer) {
    const auto h = "h." + std::to_string(layer);
    blocks_.push_back({norm(h + ".ln_1"), fan_out(h + ".attn.c_attn", 3 * w, 3),
                       fan_in(h + ".attn.c_proj", w), norm(h + ".ln_2"),
                       fan_out(h + ".mlp.c_fc", 4 * w, 1), fan_in(h + ".mlp.c_proj", 4 * w)});
  }
  final_norm_ = norm("ln_f");
  std::ranges::reverse(parameters_);
}

template <class Engine>
stint::position model<Engine>::tensor_rank() const {
  if (!tensor_group_) return {};
  return {tensor_group_->rank(), tensor_group_->size()};
}

template <class Engine>
void model<Engine>::wait_for_tensor_group() const {
  if (tensor_group_) tensor_group_->wait();
}

template <class Engine>
std::vector<stint::view> model<Engine>::gradient_views() const {
  std::vector<stint::view> views;
  views.reserve(parameters_.size());
  for (const auto& each : parameters_) views.emplace_back(std::span{each.gradient, each.count});
  return views;
}

template <class Engine>
void model<Engine>::initialise(std::uint64_t seed) {
  std::mt19937_64 random{seed};
  std::vector<float> initial;
  initial.reserve(values_.size());
  for (auto index = parameters_.size(); index-- > 0;)
    draw(parameters_[index], tensor_rank(), random, initial);
  engine_->device().copy(values_.data(), initial.data(), initial.size() * sizeof(float),
                         engine_->stream());
  refresh_operands();
  engine_->stream().synchronize();
}

template <class Engine>
double model<Engine>::flops_per_token() const {
  const auto n = [](std::size_t size) { return static_cast<std::int64_t>(size); };
  return stint::flops_per_token({n(count_parameters(shape_) - positions_.count), n(shape_.layers),
                                 n(shape_.width), n(shape_.context)});
}

template <class Engine>
void model<Engine>::reserve(std::size_t sequences) {
  engine_->stream().synchronize();
  if (sequences * shape_.context <= capacity_) return;
  const auto tokens = sequences * shape_.context;
  capacity_ = 0;
  activations_.clear();
  const auto give = [&]<class T>(T*& rows, std::size_t columns) {
    activations_.push_back(engine_->device().allocate(tokens * columns * sizeof(T)));
    rows = reinterpret_cast<T*>(activations_.back().get());
  };
  const auto w = shape_.width;
  const auto inner = w / split_.ranks;
  const auto give_norm = [&](layer_norm<real>& norm) {
    give(norm.unit, w);
    give(norm.inverse_deviation, 1);
    give(norm.output, w);
  };
  for (auto& b : blocks_) {
    give_norm(b.norm_1);
    give(b.qkv, 3 * inner);
    give(b.probabilities, shape_.heads / split_.ranks * shape_.context);
    give(b.attended, inner);
    give_norm(b.norm_2);
    give(b.hidden, 4 * inner);
    give(b.slope, 4 * inner);
  }
  give_norm(final_norm_);
  give(at_.residual, w);
  give(at_.dresidual, w);
  give(at_.narrow, w);
  give(at_.wide, 4 * inner);
  if (split_.ranks > 1) give(at_.partial, w);
  if (split_.ranks > 1 && split_.adds_in_rank_order) give(at_.all_partials, split_.ranks * w);
  give(at_.scores, shape_.context);
  give(at_.dscores, shape_.context);
  give(at_.logits, shape_.vocabulary);
  give(at_.dlogits, shape_.vocabulary);
  give(at_.losses, 1);
  give(at_.loss_parts, 1);
  text_.emplace(engine_->device(), 3 * tokens + shape_.vocabulary + 1);
  capacity_ = tokens;
}

template <class Engine>
void model<Engine>::refresh_operands() {
  if constexpr (!std::same_as<real, float>) {
    engine_->for_each(values_.size(), kernels::narrow<real>{values_.data(), operands_.data()});
  }
}

template <class Engine>
void model<Engine>::find_logits(const batch& text) {
  rows_ = text.inputs.size();
  length_ = text.length;
  if (rows_ > capacity_) throw stint::config_error{"the batch is larger than what was reserved"};
  text_->write(engine_->stream(), [&](std::span<std::int32_t> to) {
    std::ranges::copy(text.inputs, to.data());
    std::ranges::copy(text.targets, to.data() + capacity_);
    group_by_token(text.inputs, to.subspan(2 * capacity_, rows_), to.subspan(3 * capacity_));
  });
  const auto w = shape_.width;
  const layers pass{*engine_, tensor_group_, shape_, at_, rows_, length_};
  engine_->for_each_row(rows_, kernels::embed{text_->data(), tokens_.value, positions_.value, w,
                                              length_, at_.residual});
  for (const auto& b : blocks_) pass.forward(b);
  pass.forward(final_norm_);
  engine_->multiply(pass.rows_of(final_norm_.output, w),
                    matrices<real>{tokens_.operand, shape_.vocabulary, w}.t(),
                    pass.rows_of(at_.logits, shape_.vocabulary));
}

template <class Engine>
void model<Engine>::forward(const batch& text, double* total, float scale) {
  rows_ = 0;
  if (text.inputs.empty()) return;
  find_logits(text);
  engine_->for_each_row(
      rows_, kernels::cross_entropy<real>{at_.logits, text_->data() + capacity_, shape_.vocabulary,
                                          scale, at_.losses, at_.dlogits});
  add_up(*engine_, rows_, kernels::element<float>{at_.losses}, at_.loss_parts, total);
}

template <class Engine>
void model<Engine>::backward(const std::function<void(std::size_t)>& on_gradient) {
  std::size_t reported = 0;
  const auto report_down_to = [&](const parameter<real>& last) {
    while (reported < parameters_.size() && parameters_[reported].offset >= last.offset) {
      on_gradient(reported++);
    }
  };
  if (rows_ == 0) {
    engine_->for_each(gradients_.size(), kernels::clear<float>{gradients_.data()});
    return report_down_to(tokens_);
  }

  const auto w = shape_.width;
  const layers pass{*engine_, tensor_group_, shape_, at_, rows_, length_};
  const auto dlogits = pass.rows_of(at_.dlogits, shape_.vocabulary);
  engine_->multiply(dlogits, matrices<real>{tokens_.operand, shape_.vocabulary, w},
                    pass.rows_of(at_.narrow, w));
  engine_->multiply(dlogits.t(), pass.rows_of(final_norm_.output, w),
                    matrices<float>{tokens_.gradient, shape_.vocabulary, w});
  engine_->for_each(rows_ * w, kernels::clear<float>{at_.residual});
  pass.backward(final_norm_, at_.narrow);
  for (auto layer = blocks_.size(); layer-- > 0;) {
    pass.backward(blocks_[layer]);
    report_down_to(blocks_[layer].norm_1.gain);
  }
  engine_->for_each(positions_.count, kernels::clear<float>{positions_.gradient});
  engine_->sum_columns(rows_ / length_, length_ * w, kernels::element<float>{at_.residual},
                       positions_.gradient);
  const kernels::embed_backward scatter{text_->data() + 2 * capacity_,
                                        text_->data() + 3 * capacity_, at_.residual, w,
                                        tokens_.gradient};
  engine_->for_each_row(shape_.vocabulary * scatter.strips(), scatter);
  report_down_to(tokens_);
}

template <class Engine>
std::vector<float> model<Engine>::logits(const batch& text, std::size_t first) {
  find_logits(text);
  wait_for_tensor_group();
  std::vector<float> rows((rows_ - first) * shape_.vocabulary);
  engine_->device().copy(rows.data(), at_.logits + first * shape_.vocabulary,
                         rows.size() * sizeof(float), engine_->stream());
  engine_->stream().synchronize();
  return rows;
}

template <class Engine>
std::string model<Engine>::generate(std::string prompt, std::size_t count, std::uint64_t seed) {
  constexpr float temperature = 0.8F;
  std::mt19937_64 random{seed};
  reserve(1);
  for (std::size_t i = 0; i < count; ++i) {
    const auto length = std::min(prompt.size(), shape_.context);
    batch text{length};
    for (const char byte : prompt.substr(prompt.size() - length)) {
      text.inputs.push_back(static_cast<unsigned char>(byte));
    }
    auto odds = logits(text, length - 1);
    const float largest = std::ranges::max(odds);
    for (auto& each : odds) each = std::exp((each - largest) / temperature);
    prompt += static_cast<char>(std::discrete_distribution<int>{odds.begin(), odds.end()}(random));
  }
  return prompt;
}

}  // namespace gpt
