#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <random>
#include <span>
#include <vector>

constexpr std::size_t width = 16;

/// One residual layer, `y = x + tanh(W x)`, with the activations of a whole step. Its calls work
/// on one row each.
struct stage {
  stage(unsigned seed, std::size_t most_rows)
      : inputs(most_rows * width), outputs(inputs), from_behind(inputs), to_front(inputs) {
    std::mt19937 random{seed};
    for (auto& each : weights) each = static_cast<float>(random() % 2001) / 4000 - 0.25F;
  }

  static std::span<float> at(std::vector<float>& rows, std::size_t index) {
    return std::span{rows}.subspan(index * width, width);
  }

  void forward(std::size_t index) {
    const auto x = at(inputs, index);
    for (std::size_t i = 0; i < width; ++i) {
      float sum = 0;
      for (std::size_t j = 0; j < width; ++j) sum += weights[i * width + j] * x[j];
      at(outputs, index)[i] = x[i] + std::tanh(sum);
    }
  }

  void backward(std::size_t index) {
    const auto x = at(inputs, index);
    const auto dy = at(from_behind, index);
    const auto dx = at(to_front, index);
    std::ranges::copy(dy, dx.begin());
    for (std::size_t i = 0; i < width; ++i) {
      const float activation = at(outputs, index)[i] - x[i];
      const float slope = dy[i] * (1 - activation * activation);
      for (std::size_t j = 0; j < width; ++j) {
        gradient[i * width + j] += slope * x[j];
        dx[j] += slope * weights[i * width + j];
      }
    }
  }

  std::array<float, width * width> weights{};
  std::array<float, width * width> gradient{};
  std::vector<float> inputs;
  std::vector<float> outputs;
  std::vector<float> from_behind;  ///< The loss's gradient by the outputs,
  std::vector<float> to_front;     ///< and by the inputs.
};
