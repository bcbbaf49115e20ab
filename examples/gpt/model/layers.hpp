#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <span>

#include "gpt/model/kernels.hpp"
#include "gpt/model/parts.hpp"

namespace gpt {

constexpr std::size_t parts_for(std::size_t count) {
  return (count - 1) / kernels::partial_sums<int>::width + 1;
}

/// Adds `count` terms to `total`. `parts` needs `parts_for(count)` elements.
template <class Engine, class Term>
// NOLINTNEXTLINE(readability-non-const-parameter): a kernel writes to it.
void add_up(Engine& engine, std::size_t count, Term term, double* parts, double* total) {
  engine.for_each_row(parts_for(count), kernels::partial_sums<Term>{term, count, parts});
  engine.for_each_row(1, kernels::add_parts{parts, parts_for(count), total});
}

/// GPT-2's blocks, forward and backward, for one batch. Backward overwrites their gradients.
///
/// Attention and the MLP each fan out from the residual stream and back in. With a `tensor_group`,
/// a rank has only its share of what lies between, and the ranks add up what comes out.
template <class Engine>
class layers {
  using real = typename Engine::real;
  using communicator = typename Engine::communicator;

 public:
  layers(Engine& engine, communicator* tensor_group, const architecture& shape,
         const workspace<real>& shared, std::size_t tokens, std::size_t length)
      : engine_{&engine},
        group_{tensor_group},
        at_{shared},
        rows_{tokens},
        length_{length},
        ranks_{tensor_group ? static_cast<std::size_t>(tensor_group->size()) : 1},
        width_{shape.width},
        inner_{shape.width / ranks_},
        heads_{shape.heads / ranks_} {}

  template <class T>
  matrices<T> rows_of(T* data, std::size_t columns) const {
    return {data, rows_, columns};
  }

  /// A block up to the input of its MLP, or of its experts.
  void forward_attention(const block<real>& b) const {
    forward(b.norm_1);
    fan_out(b.attend, b.norm_1.output, b.qkv);
    attention(b);
    fan_in(b.mix, b.attended);
    forward(b.norm_2);
  }

  void forward_mlp(const block<real>& b) const {
    fan_out(b.expand, b.norm_2.output, b.hidden);
    engine_->for_each(rows_ * 4 * inner_, kernels::gelu<real>{b.hidden, b.slope});
    fan_in(b.contract, b.hidden);
  }

  /// Leaves the gradient of its input in the workspace's `narrow`, for `backward_attention`.
  void backward_mlp(const block<real>& b) const {
    fan_in_backward(b.contract, b.hidden, at_.wide);
    engine_->for_each(rows_ * 4 * inner_, kernels::gelu_backward<real>{b.slope, at_.wide});
    fan_out_backward(b.expand, b.norm_2.output, at_.wide, at_.narrow);
  }

  void backward_attention(const block<real>& b) const {
    backward(b.norm_2, at_.narrow);
    fan_in_backward(b.mix, b.attended, at_.narrow);
    attention_backward(b, at_.narrow, at_.wide);
    fan_out_backward(b.attend, b.norm_1.output, at_.wide, at_.narrow);
    backward(b.norm_1, at_.narrow);
  }

  /// Normalises the residual stream.
  void forward(const layer_norm<real>& norm) const {
    engine_->for_each_row(
        rows_, kernels::normalise<real>{at_.residual, norm.gain.value, norm.bias.value, width_,
                                        norm.unit, norm.inverse_deviation, norm.output});
  }

  void backward(const layer_norm<real>& norm, const real* dy) const {
    engine_->sum_columns(rows_, width_, kernels::product<real>{dy, norm.unit}, norm.gain.gradient);
    engine_->sum_columns(rows_, width_, kernels::element<real>{dy}, norm.bias.gradient);
    engine_->for_each_row(rows_, kernels::normalise_backward<real>{
                                     dy, norm.unit, norm.inverse_deviation, norm.gain.value, width_,
                                     at_.residual, at_.dresidual});
  }

  void fan_out(const linear<real>& layer, real* x, real* y) const {
    engine_->for_each_row(
        rows_, kernels::put_bias<real, real, false>{layer.bias.value, layer.bias.count, y});
    for (std::size_t section = 0; section < layer.sections; ++section) {
      engine_->multiply(rows_of(x, layer.inputs()),
                        shaped_as_weight(layer, layer.weight.value, section),
                        outputs_of(layer, y, section), 1, 1);
    }
  }

  /// `dx` may be `x`.
  void fan_out_backward(const linear<real>& layer, real* x, real* dy, real* dx) const {
    find_gradients(layer, rows_of(x, layer.inputs()), dy);
    const auto propagate_to = [&](auto* sum) {
      for (std::size_t section = 0; section < layer.sections; ++section) {
        engine_->multiply(outputs_of(layer, dy, section),
                          shaped_as_weight(layer, layer.weight.value, section).t(),
                          rows_of(sum, layer.inputs()), 1, section == 0 ? 0.0F : 1.0F);
      }
    };
    if (!group_) return propagate_to(dx);
    propagate_to(at_.partial);
    sum_partials();
    engine_->for_each(rows_ * width_, kernels::narrow<real>{at_.partial, dx});
  }

 private:
  template <class T>
  static matrices<T> shaped_as_weight(const linear<real>& layer, T* data, std::size_t section = 0) {
    const auto outputs = layer.bias.count / layer.sections;
    return {data + section * layer.inputs() * outputs, layer.inputs(), outputs};
  }

  matrices<real> outputs_of(const linear<real>& layer, real* y, std::size_t section) const {
    const auto outputs = layer.bias.count / layer.sections;
    return {y + section * outputs, rows_, outputs, layer.bias.count};
  }

  /// Adds to the residual stream.
  void fan_in(const linear<real>& layer, real* x) const {
    const auto w = shaped_as_weight(layer, layer.weight.value);
    engine_->for_each_row(
        rows_, kernels::put_bias<real, float, true>{layer.bias.value, width_, at_.residual});
    if (!group_)
      return engine_->multiply(rows_of(x, w.rows), w, rows_of(at_.residual, width_), 1, 1);
    engine_->multiply(rows_of(x, w.rows), w, rows_of(at_.partial, width_));
    sum_partials();
    engine_->for_each(rows_ * width_, kernels::add{at_.partial, at_.residual});
  }

  void fan_in_backward(const linear<real>& layer, real* x, real* dx) const {
    const auto w = shaped_as_weight(layer, layer.weight.value);
    engine_->multiply(rows_of(at_.dresidual, width_), w.t(), rows_of(dx, w.rows));
    find_gradients(layer, rows_of(x, w.rows), at_.dresidual);
  }

  void find_gradients(const linear<real>& layer, matrices<real> x, real* dy) const {
    for (std::size_t section = 0; section < layer.sections; ++section) {
      engine_->multiply(x.t(), outputs_of(layer, dy, section),
                        shaped_as_weight(layer, layer.weight.gradient, section));
    }
    engine_->sum_columns(rows_, layer.bias.count, kernels::element<real>{dy}, layer.bias.gradient);
  }

  void sum_partials() const {
    const std::span mine{at_.partial, rows_ * width_};
    if (!at_.all_partials) return group_->all_reduce(mine, engine_->stream());
    group_->all_gather(mine, std::span{at_.all_partials, ranks_ * mine.size()}, engine_->stream());
    engine_->sum_columns(ranks_, mine.size(), kernels::element<float>{at_.all_partials},
                         at_.partial);
  }

  /// One head's columns in each sequence, in rows that have `parts` such sets of heads side by
  /// side.
  matrices<real> head_of(real* all, std::size_t head, std::size_t part = 0,
                         std::size_t parts = 1) const {
    const auto columns = inner_ / heads_;
    const auto stride = parts * inner_;
    return {all + part * inner_ + head * columns,
            length_,
            columns,
            stride,
            rows_ / length_,
            length_ * stride};
  }

  /// One head's square of scores for each sequence.
  template <class T>
  matrices<T> squares_of(T* all, std::size_t head = 0) const {
    return {all + head * rows_ * length_,
            length_,
            length_,
            length_,
            rows_ / length_,
            length_ * length_};
  }

  float attention_scale() const { return std::sqrt(float(heads_) / float(inner_)); }

  void attention(const block<real>& b) const {
    for (std::size_t head = 0; head < heads_; ++head) {
      const auto part = [&](std::size_t index) { return head_of(b.qkv, head, index, 3); };
      const auto p = squares_of(b.probabilities, head);
      engine_->multiply(part(0), part(1).t(), squares_of(at_.scores), attention_scale());
      engine_->for_each_row(rows_, kernels::causal_softmax<real>{at_.scores, length_, p.data});
      engine_->multiply(p, part(2), head_of(b.attended, head));
    }
  }

  void attention_backward(const block<real>& b, real* dy, real* dqkv) const {
    const auto dscores = squares_of(at_.dscores);
    for (std::size_t head = 0; head < heads_; ++head) {
      const auto part = [&](std::size_t index) { return head_of(b.qkv, head, index, 3); };
      const auto dpart = [&](std::size_t index) { return head_of(dqkv, head, index, 3); };
      const auto p = squares_of(b.probabilities, head);
      engine_->multiply(p.t(), head_of(dy, head), dpart(2));
      engine_->multiply(head_of(dy, head), part(2).t(), squares_of(at_.scores));
      engine_->for_each_row(
          rows_, kernels::softmax_backward<real>{p.data, at_.scores, length_, dscores.data});
      engine_->multiply(dscores, part(1), dpart(0), attention_scale());
      engine_->multiply(dscores.t(), part(0), dpart(1), attention_scale());
    }
  }

  Engine* engine_;
  communicator* group_;
  workspace<real> at_;
  std::size_t rows_;
  std::size_t length_;
  std::size_t ranks_;
  std::size_t width_;
  std::size_t inner_;  ///< The width of this rank's heads together.
  std::size_t heads_;
};

}  // namespace gpt
