#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "gpt/model/tensor_parallel.hpp"

// What a model is made of. All pointers are to the device's memory.
namespace gpt {

struct architecture {
  std::size_t layers = 4;
  std::size_t heads = 4;
  std::size_t width = 128;
  std::size_t context = 64;
  std::size_t vocabulary = 256;  ///< With bytes as tokens, any file can be learned.
};

/// Sequences of one length, one after another, and the token that follows each position.
struct batch {
  std::size_t length = 0;
  std::vector<std::int32_t> inputs{};
  std::vector<std::int32_t> targets{};

  std::size_t sequences() const { return inputs.size() / length; }

  batch sequence(std::size_t index) const {
    const auto begin = static_cast<std::ptrdiff_t>(index * length);
    const auto end = begin + static_cast<std::ptrdiff_t>(length);
    return {length,
            {inputs.begin() + begin, inputs.begin() + end},
            {targets.begin() + begin, targets.begin() + end}};
  }
};

/// Consecutive elements of the model's flat arrays of weights and gradients.
struct range {
  std::size_t first = 0;
  std::size_t count = 0;

  std::size_t end() const { return first + count; }

  range within(range other) const {
    const auto begin = std::max(first, other.first);
    return {begin, std::max(begin, std::min(end(), other.end())) - begin};
  }

  bool operator==(const range&) const = default;
};

/// The norm is summed in granules of this many elements, and ZeRO cuts only between granules.
inline constexpr std::size_t granule = 1024;

/// An operand of a product: `count` row-major matrices within larger ones, `step` elements apart.
template <class T>
struct matrices {
  T* data;
  std::size_t rows;
  std::size_t columns;
  std::size_t stride = columns;
  std::size_t count = 1;
  std::size_t step = 0;
  bool transposed = false;

  matrices t() const { return {data, columns, rows, stride, count, step, !transposed}; }
};

/// Initial values are normally distributed, or all equal if the deviation is 0.
struct distribution {
  float mean = 0;
  float deviation = 0;
};

/// One tensor of weights. `name` and `shape` are Hugging Face's; the rest is of this rank's part.
template <class Real>
struct parameter {
  std::string name{};
  stint::dims shape{};
  distribution initial{};
  cut split{};
  std::size_t offset = 0;  ///< In the model's flat arrays.
  std::size_t count = 0;
  float* value = nullptr;   ///< In full precision.
  Real* operand = nullptr;  ///< What products read. In fp32 it is `value`.
  float* gradient = nullptr;

  range elements() const { return {offset, count}; }
};

/// y = xW + b, with W stored as inputs by outputs, as GPT-2 stores it.
template <class Real>
struct linear {
  parameter<Real> weight;
  parameter<Real> bias;
};

template <class Real>
struct layer_norm {
  parameter<Real> gain;
  parameter<Real> bias;
  Real* unit = nullptr;
  float* inverse_deviation = nullptr;
  Real* output = nullptr;
};

/// A transformer block, and what its backward pass needs: one row for each token.
template <class Real>
struct block {
  layer_norm<Real> norm_1;
  linear<Real> attend;
  linear<Real> mix;
  layer_norm<Real> norm_2;
  linear<Real> expand;
  linear<Real> contract;
  Real* qkv = nullptr;  ///< Queries, keys and values, side by side.
  Real* probabilities = nullptr;
  Real* attended = nullptr;
  Real* hidden = nullptr;
  Real* slope = nullptr;
};

/// What the layers pass to each other.
template <class Real>
struct workspace {
  float* residual = nullptr;  ///< Its gradient, during the backward pass.
  Real* dresidual = nullptr;
  Real* narrow = nullptr;
  Real* wide = nullptr;
  float* partial = nullptr;       ///< This rank's term of a sum over the tensor ranks.
  float* all_partials = nullptr;  ///< Only if those are added in rank order.
  float* scores = nullptr;
  Real* dscores = nullptr;
  float* logits = nullptr;
  Real* dlogits = nullptr;
  float* losses = nullptr;
  double* loss_parts = nullptr;
};

}  // namespace gpt
