#pragma once

#include <array>
#include <cmath>
#include <cstddef>
#include <random>

constexpr std::size_t width = 16;
using row = std::array<float, width>;

/// One residual layer, `y = x + tanh(W x)`. Its calls work on one row each.
struct stage {
  explicit stage(unsigned seed) {
    std::mt19937 random{seed};
    for (auto& each : weights) each = static_cast<float>(random() % 2001) / 4000 - 0.25F;
  }

  row forward(const row& x) const {
    row y{};
    for (std::size_t i = 0; i < width; ++i) {
      float sum = 0;
      for (std::size_t j = 0; j < width; ++j) sum += weights[i * width + j] * x[j];
      y[i] = x[i] + std::tanh(sum);
    }
    return y;
  }

  /// Adds to `gradient`, and gives the loss's gradient by `x`.
  row backward(const row& x, const row& y, const row& dy) {
    row dx = dy;
    for (std::size_t i = 0; i < width; ++i) {
      const float activation = y[i] - x[i];
      const float slope = dy[i] * (1 - activation * activation);
      for (std::size_t j = 0; j < width; ++j) {
        gradient[i * width + j] += slope * x[j];
        dx[j] += slope * weights[i * width + j];
      }
    }
    return dx;
  }

  std::array<float, width * width> weights{};
  std::array<float, width * width> gradient{};
};
