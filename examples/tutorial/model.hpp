#pragma once

// The tutorial's model, which knows nothing of stint: a polynomial that learns sin(3x).

#include <chrono>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <numeric>
#include <thread>
#include <vector>

using tensor = std::vector<double>;
using indices = std::vector<std::uint64_t>;

constexpr int parameters = 12;
constexpr int steps = 400;
constexpr int batch = 96;
/// A batch covers the data once, so the order of the samples does not change the result.
constexpr int samples = batch;

/// The samples of a step, in the order of the data.
inline indices batch_of(std::int64_t step) {
  indices chosen(batch);
  std::iota(chosen.begin(), chosen.end(), step * batch % samples);
  return chosen;
}

/// Sleeps where a real model would compute, so that there is time to kill a rank.
inline void pretend_to_compute() {
  const char* given = std::getenv("STEP_MS");  // NOLINT(concurrency-mt-unsafe): nothing sets it.
  const auto pause = given == nullptr ? 50 : std::strtol(given, nullptr, 10);
  std::this_thread::sleep_for(std::chrono::milliseconds{pause});
}

/// Sets `gradient` to the part of the batch's gradient that is due to these samples, and gives
/// their part of the loss.
inline double forward_backward(const tensor& weights, const indices& chosen, tensor& gradient) {
  pretend_to_compute();
  double loss = 0;
  for (auto& each : gradient) each = 0;
  for (const auto sample : chosen) {
    const double x = 2 * static_cast<double>(sample) / samples - 1;
    double error = -std::sin(3 * x);
    for (std::size_t i = 0; i < parameters; ++i) error += weights[i] * std::pow(x, i);
    for (std::size_t i = 0; i < parameters; ++i) gradient[i] += 2 * error * std::pow(x, i) / batch;
    loss += error * error / batch;
  }
  return loss;
}

/// A step of SGD with momentum, for all the parameters or for a slice of them.
inline void update(tensor& weights, tensor& momentum, const tensor& gradient) {
  for (std::size_t i = 0; i < weights.size(); ++i) {
    momentum[i] = 0.9 * momentum[i] + gradient[i];
    weights[i] -= 0.02 * momentum[i];
  }
}

inline void print_result(const tensor& weights) {
  tensor gradient(parameters);
  std::printf("final loss %.9f\n", forward_backward(weights, batch_of(0), gradient));
}
