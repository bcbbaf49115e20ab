#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

// The layers of GPT-2, forward and backward. Activations are row-major, one row for each token.
// A layer keeps what its backward pass needs, and that pass overwrites its parameters' gradients.
namespace gpt {

using floats = std::span<float>;
using const_floats = std::span<const float>;

struct parameter {
  floats value;
  floats gradient;
};

/// y = xW + b, with W stored as inputs by outputs, as GPT-2 stores it.
struct linear {
  parameter weight;
  parameter bias;
  const_floats input{};
  std::vector<float> output{};

  floats forward(const_floats x);
  /// Sets `dx`.
  void backward(const_floats dy, std::vector<float>& dx) const;
};

struct layer_norm {
  parameter weight;
  parameter bias;
  std::vector<float> normalised{};
  std::vector<float> inverse_deviation{};
  std::vector<float> output{};

  const_floats forward(const_floats x);
  /// Adds to `dx`, which is the gradient of the residual stream.
  void backward(const_floats dy, floats dx) const;
};

/// The tanh approximation. Both passes work in place.
struct gelu {
  std::vector<float> slope{};

  const_floats forward(floats x);
  void backward(floats dy) const;
};

/// Causal self-attention on rows of queries, keys and values side by side.
struct attention {
  std::size_t heads;
  std::size_t width;
  std::size_t length = 0;
  const_floats input{};
  std::vector<float> probabilities{};
  std::vector<float> output{};

  const_floats forward(const_floats qkv, std::size_t sequence_length);
  void backward(const_floats dy, std::vector<float>& dqkv) const;
};

/// Token and position embeddings. The token table is also the output projection.
struct embedding {
  parameter tokens;
  parameter positions;
  std::size_t width;
  const_floats hidden{};

  void forward(std::span<const std::uint8_t> text, std::size_t length, std::vector<float>& x) const;
  void project(const_floats x, std::vector<float>& logits);
  /// Sets `dx` and the token table's gradient, which `backward` then adds to.
  void project_backward(const_floats dlogits, std::vector<float>& dx) const;
  void backward(std::span<const std::uint8_t> text, std::size_t length, const_floats dx) const;
};

void add(const_floats from, floats to);

void softmax(floats row);

/// Gives the summed loss, and leaves `scale` times its gradient in place of the logits.
double cross_entropy(floats logits, std::span<const std::uint8_t> targets, float scale);

/// Keeps OpenBLAS to one thread, since each rank is a process, and gives that thread's best FLOP/s.
double measure_gemm_peak();

}  // namespace gpt
