#pragma once

#include <cmath>
#include <random>
#include <vector>

#include "gpt/batch_sums.hpp"
#include "gpt/cpu_engine.hpp"
#include "support.hpp"

namespace test {

inline gpt::batch random_text(const gpt::architecture& shape, std::size_t sequences) {
  std::mt19937 random{3};
  gpt::batch text{shape.context};
  for (std::size_t i = 0; i < sequences * shape.context; ++i) {
    text.inputs.push_back(static_cast<std::int32_t>(random() % 9));
    text.targets.push_back(static_cast<std::int32_t>(random() % 9));
  }
  return text;
}

inline std::vector<gpt::batch> samples_of(const gpt::batch& text) {
  std::vector<gpt::batch> samples(text.sequences());
  for (std::size_t i = 0; i < samples.size(); ++i) samples[i] = text.sequence(i);
  return samples;
}

inline double relative_error(const std::vector<float>& found, const std::vector<float>& expected) {
  double squared_error = 0;
  double squared_size = 0;
  for (std::size_t i = 0; i < expected.size(); ++i) {
    squared_error += std::pow(found.at(i) - expected[i], 2);
    squared_size += std::pow(expected[i], 2);
  }
  return std::sqrt(squared_error / squared_size);
}

/// A model far enough from its initial values that no term of the gradient is negligible. Every
/// call waits for its result.
template <class Engine>
struct shaken_gpt {
  shaken_gpt(const gpt::architecture& shape, float deviation) : model{engine, shape} {
    model.initialise(1);
    std::mt19937 random{2};
    for (const auto& each : model.parameters()) {
      auto values = read(each.value, each.count);
      for (auto& value : values) value += std::normal_distribution<float>{0, deviation}(random);
      engine.device().copy(each.value, values.data(), each.count * sizeof(float), engine.stream());
      engine.stream().synchronize();
    }
    model.refresh_operands();
    model.reserve(3);
  }

  double loss(const gpt::batch& text, float scale = 0) {
    return total_of([&](double* sum) { model.forward(text, sum, scale); });
  }

  std::vector<float> gradient(std::size_t index) {
    return read(model.parameters()[index].gradient, model.parameters()[index].count);
  }

  /// Leaves the mean loss's gradient in the model, and gives the summed loss.
  double sum_exactly(const std::vector<gpt::batch>& samples) {
    const gpt::partition whole{everything().count};
    const auto sums = gpt::make_exact_sums(engine, model, whole);
    sums->clear(std::ssize(samples));
    for (const auto& each : samples) sums->forward_backward(each, nullptr);
    return sums->read().loss * static_cast<double>(samples.size() * model.shape().context);
  }

  gpt::range everything() const { return {0, model.values().size()}; }
  std::vector<float> gradients() { return read(model.gradients().data(), everything().count); }

  /// Takes AdamW's first step, at its peak rate, and gives the gradient's norm.
  double step() {
    gpt::adamw<Engine> optimizer{engine, model, {.steps = 200}};
    optimizer.own(everything());
    optimizer.initialise();
    gpt::gradient_norm<Engine> squares{engine, model};
    squares.find_parts(everything());
    const auto norm = std::sqrt(total_of([&](double* sum) { squares.add_parts_to(sum); }));
    optimizer.update(100, static_cast<float>(norm));
    engine.stream().synchronize();
    return norm;
  }

  std::vector<float> read(const float* from, std::size_t count) {
    std::vector<float> values(count);
    engine.device().copy(values.data(), from, count * sizeof(float), engine.stream());
    engine.stream().synchronize();
    return values;
  }

  double total_of(const std::function<void(double*)>& add) {
    total.write(engine.stream(), [](auto only) { only[0] = 0; });
    add(total.data());
    return total.read(engine.stream())[0];
  }

  Engine engine{1};
  gpt::model<Engine> model;
  mirrored<typename Engine::device_type, double> total{engine.device(), 1};
};

}  // namespace test
