#pragma once

// A model of several layers, which knows nothing of stint. It learns to mirror a vector.

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstdio>
#include <span>
#include <string>
#include <vector>

using matrix = std::vector<float>;  ///< `width` numbers for each sample.

constexpr int layers = 4;
constexpr int width = 16;
constexpr int steps = 200;
constexpr int batch = 48;

inline std::string name_of(int layer) { return "layer" + std::to_string(layer); }

/// The samples from `begin` to `end` of the one batch.
inline matrix inputs(std::int64_t begin, std::int64_t end) {
  matrix x;
  for (auto i = begin * width; i < end * width; ++i) x.push_back(std::sin(float(i * i % 1009)));
  return x;
}

/// y = x + Wx
inline matrix forward(std::span<const float> w, std::span<const float> x) {
  matrix y(x.begin(), x.end());
  for (std::size_t i = 0; i < y.size(); ++i) {
    for (std::size_t j = 0; j < width; ++j) y[i] += w[i % width * width + j] * x[i - i % width + j];
  }
  return y;
}

/// Adds to the gradient of the weights, and gives that of the input.
inline matrix backward(std::span<const float> w, std::span<const float> x,
                       std::span<const float> dy, std::span<float> dw) {
  matrix dx(dy.begin(), dy.end());
  for (std::size_t i = 0; i < dy.size(); ++i) {
    for (std::size_t j = 0; j < width; ++j) {
      dw[i % width * width + j] += dy[i] * x[i - i % width + j];
      dx[i - i % width + j] += dy[i] * w[i % width * width + j];
    }
  }
  return dx;
}

/// Adds these samples' part of the loss, and gives the gradient of their outputs `y`.
inline matrix compare(std::span<const float> y, std::span<const float> x, float& loss) {
  matrix dy(y.size());
  for (std::size_t i = 0; i < y.size(); ++i) {
    const float error = y[i] - x[i - i % width + (width - 1 - i % width)];
    loss += error * error / batch;
    dy[i] = 2 * error / batch;
  }
  return dy;
}

inline void descend(std::span<float> w, std::span<const float> dw) {
  for (std::size_t i = 0; i < w.size(); ++i) w[i] -= 0.01F * dw[i];
}

inline void print_loss(float loss) { std::printf("last loss %.3f\n", double{loss}); }
