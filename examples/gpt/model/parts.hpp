#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <vector>

#include <stint/core/mesh.hpp>
#include <stint/core/view.hpp>

// What a model is made of. All pointers are to the device's memory.
namespace gpt {

struct architecture {
  std::size_t layers = 4;
  std::size_t heads = 4;
  std::size_t width = 128;
  std::size_t context = 64;
  std::size_t vocabulary = 256;  ///< With bytes as tokens, any file can be learned.
  std::size_t experts = 0;       ///< If there are any, they take the place of each block's MLP.
  float balance = 0.01F;         ///< The weight of the loss that evens out the experts' loads.

  /// The experts that each token goes to.
  std::size_t top_k() const { return std::min<std::size_t>(experts, 2); }
};

/// A step of a pass through the model, for which one unit of weights is gathered.
struct part {
  enum kind : std::uint8_t { embedding, block, experts, head };

  kind what;
  std::size_t layer = 0;
};

/// Sequences of one length, one after another, and the token that follows each position.
struct batch {
  std::size_t length = 0;
  std::vector<std::int32_t> inputs{};
  std::vector<std::int32_t> targets{};

  std::size_t sequences() const { return inputs.size() / length; }

  batch share(stint::position which) const {
    const auto [first, last] = which.share_of(static_cast<std::int64_t>(sequences()));
    const auto cut = [&, begin = first, end = last](const std::vector<std::int32_t>& all) {
      const auto row = static_cast<std::int64_t>(all.empty() ? 0 : length);
      return std::vector(all.begin() + begin * row, all.begin() + end * row);
    };
    return {length, cut(inputs), cut(targets)};
  }
};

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

/// For the engines, whose operands are never `const`.
template <class T>
T* elements_of(stint::const_view data) {
  return reinterpret_cast<T*>(const_cast<std::byte*>(data.data()));
}

/// This rank's part of a parameter, for as long as it is gathered.
template <class Real>
struct weights {
  Real* value = nullptr;
  float* gradient = nullptr;
  std::size_t count = 0;

  /// One of so many equal pieces, such as an expert's.
  weights piece(std::size_t index, std::size_t pieces) const {
    const auto first = count / pieces * index;
    return {value + first, gradient != nullptr ? gradient + first : nullptr, count / pieces};
  }
};

/// y = xW + b, with W stored as inputs by outputs, as GPT-2 stores it.
template <class Real>
struct linear {
  weights<Real> weight;
  weights<Real> bias;
  std::size_t sections = 1;  ///< W is stored as that many matrices, each for some of the outputs.

  std::size_t inputs() const { return weight.count / bias.count; }
};

template <class Real>
struct layer_norm {
  weights<Real> gain;
  weights<Real> bias;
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
  Real* dchoices = nullptr;  ///< The gradient of what each chosen expert was given.
  Real* drouter = nullptr;
  float* logits = nullptr;
  float* losses = nullptr;
  double* loss_parts = nullptr;
};

}  // namespace gpt
