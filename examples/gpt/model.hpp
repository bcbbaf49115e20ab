#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>
#include <string>
#include <vector>

#include <stint/core/box.hpp>

#include "layers.hpp"

namespace gpt {

/// Tokens are bytes, so any file can be learned.
inline constexpr std::size_t vocabulary = 256;

struct architecture {
  std::size_t layers = 4;
  std::size_t heads = 4;
  std::size_t width = 128;
  std::size_t context = 64;
};

/// Sequences of one length, one after another, and the token that follows each position.
struct batch {
  std::size_t length = 0;
  std::vector<std::uint8_t> inputs{};
  std::vector<std::uint8_t> targets{};
};

/// A parameter, by the name and shape that Hugging Face's GPT-2 gives it.
struct tensor : parameter {
  std::string name;
  stint::dims shape;
  std::size_t offset;  ///< In the model's flat arrays.
};

class model {
 public:
  model(const architecture& shape, std::uint64_t seed);
  model(const model&) = delete;
  model& operator=(const model&) = delete;
  ~model() = default;

  /// In the order in which `backward` finishes their gradients, which is falling offset.
  const std::vector<tensor>& tensors() const { return tensors_; }
  std::size_t parameter_count() const { return values_.size(); }
  double flops_per_token() const;

  /// The summed loss. It prepares `backward` to find the gradient of `scale` times that.
  double loss(const batch& text, float scale = 0);

  /// Calls `on_gradient` with each index into `tensors` as soon as that gradient is final.
  void backward(const batch& text, const std::function<void(std::size_t)>& on_gradient);

  std::string generate(std::string prompt, std::size_t count, std::uint64_t seed);

 private:
  struct block {
    layer_norm norm_1;
    linear qkv;
    attention attend;
    linear mix;
    layer_norm norm_2;
    linear expand;
    gelu activate;
    linear contract;
  };

  void forward(std::span<const std::uint8_t> text, std::size_t length);

  architecture shape_;
  std::vector<float> values_;
  std::vector<float> gradients_;
  std::vector<tensor> tensors_;

  embedding embed_{};
  std::vector<block> blocks_;
  layer_norm final_norm_{};

  std::vector<float> residual_;  ///< Its gradient, during the backward pass.
  std::vector<float> logits_;
  std::vector<float> narrow_;  ///< Gradients on their way between two layers.
  std::vector<float> wide_;
  std::vector<float> dqkv_;
};

}  // namespace gpt
