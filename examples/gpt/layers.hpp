#pragma once

#include <cmath>
#include <cstddef>

#include "kernels.hpp"
#include "matrices.hpp"
#include "parts.hpp"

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

/// GPT-2's blocks, forward and backward, for one batch. Backward overwrites the gradients.
template <class Engine>
class layers {
  using real = typename Engine::real;

 public:
  layers(Engine& engine, const architecture& shape, const workspace<real>& shared,
         std::size_t tokens, std::size_t length)
      : engine_{&engine},
        at_{shared},
        rows_{tokens},
        length_{length},
        width_{shape.width},
        heads_{shape.heads} {}

  template <class T>
  matrices<T> rows_of(T* data, std::size_t columns) const {
    return {data, rows_, columns};
  }

  void forward(const block<real>& b) const {
    forward(b.norm_1);
    apply<false>(b.attend, b.norm_1.output, b.qkv);
    attention(b);
    apply<true>(b.mix, b.attended, at_.residual);

    forward(b.norm_2);
    apply<false>(b.expand, b.norm_2.output, b.hidden);
    engine_->for_each(rows_ * 4 * width_, kernels::gelu<real>{b.hidden, b.slope});
    apply<true>(b.contract, b.hidden, at_.residual);
  }

  void backward(const block<real>& b) const {
    backward(b.contract, b.hidden, at_.dresidual, at_.wide);
    engine_->for_each(rows_ * 4 * width_, kernels::gelu_backward<real>{b.slope, at_.wide});
    backward(b.expand, b.norm_2.output, at_.wide, at_.narrow);
    backward(b.norm_2, at_.narrow);

    backward(b.mix, b.attended, at_.dresidual, at_.narrow);
    attention_backward(b, at_.narrow, at_.wide);
    backward(b.attend, b.norm_1.output, at_.wide, at_.narrow);
    backward(b.norm_1, at_.narrow);
  }

  /// Of the residual stream.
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

 private:
  template <class T>
  static matrices<T> shaped_as_weight(const linear<real>& layer, T* data) {
    return {data, layer.weight.count / layer.bias.count, layer.bias.count};
  }

  /// Sets `y`, or adds to it.
  template <bool Adds, class Out>
  void apply(const linear<real>& layer, real* x, Out* y) const {
    const auto w = shaped_as_weight(layer, layer.weight.operand);
    engine_->for_each_row(rows_, kernels::put_bias<Out, Adds>{layer.bias.value, w.columns, y});
    engine_->multiply(rows_of(x, w.rows), w, rows_of(y, w.columns), 1, 1);
  }

  void backward(const linear<real>& layer, real* x, real* dy, real* dx) const {
    const auto w = shaped_as_weight(layer, layer.weight.operand);
    engine_->multiply(rows_of(dy, w.columns), w.t(), rows_of(dx, w.rows));
    engine_->multiply(rows_of(x, w.rows).t(), rows_of(dy, w.columns),
                      shaped_as_weight(layer, layer.weight.gradient));
    engine_->sum_columns(rows_, w.columns, kernels::element<real>{dy}, layer.bias.gradient);
  }

  /// One head's columns in each sequence, in rows that have `parts` such sets of heads side by
  /// side.
  matrices<real> head_of(real* all, std::size_t head, std::size_t part = 0,
                         std::size_t parts = 1) const {
    const auto columns = width_ / heads_;
    const auto stride = parts * width_;
    return {all + part * width_ + head * columns,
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

  float attention_scale() const { return std::sqrt(float(heads_) / float(width_)); }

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
  workspace<real> at_;
  std::size_t rows_;
  std::size_t length_;
  std::size_t width_;
  std::size_t heads_;
};

}  // namespace gpt
