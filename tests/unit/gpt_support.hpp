#pragma once

#include <cmath>
#include <map>
#include <random>
#include <vector>

#include "gpt/cpu_engine.hpp"
#include "gpt/model/optimizer.hpp"
#include "gpt/parallel_model.hpp"
#include "parallel/plain_generation.hpp"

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

/// The same sequences, from last to first.
inline gpt::batch reversed(const gpt::batch& text) {
  gpt::batch result{text.length};
  for (int count = int(text.sequences()), i = count; i-- > 0;) {
    const auto one = text.share({i, count});
    result.inputs.insert(result.inputs.end(), one.inputs.begin(), one.inputs.end());
    result.targets.insert(result.targets.end(), one.targets.begin(), one.targets.end());
  }
  return result;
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

/// One rank of a model that is far enough from its initial values that no term of the gradient is
/// negligible. It takes batches of up to three sequences. Every call waits for its result.
template <class Engine>
struct shaken_gpt {
  using communicator = typename Engine::communicator;
  static constexpr int batch = 3;

  shaken_gpt(const gpt::architecture& shape, float deviation, const gpt::parallelism& layout = {},
             const std::optional<stint::bootstrap>& peers = {})
      : gen{communicator{peers ? *peers : stint::bootstrap_through(dir.store(), 0, 1),
                         engine.device()},
            layout.axes(), layout.overlays(shape)},
        model{engine, shape, {std::size_t(layout.tensor_ranks), layout.exact}},
        total{engine, layout.exact},
        parameters{state, sharding(layout), engine.device()},
        network{gen, layout, batch, model, parameters} {
    parameters.initialise(engine.stream(), [&](const stint::parameter_shard& shard) {
      const bool is_gain = shard.name.find("ln_") != std::string::npos && shard.name.ends_with("t");
      const auto values =
          gpt::draw({shard.name, shard.where.shape, {is_gain ? 1.0F : 0.0F, deviation}},
                    std::get<std::vector<stint::box>>(shard.where.region), 1);
      engine.device().copy(shard.weights.data(), values.data() + shard.range.begin,
                           shard.weights.size_bytes(), engine.stream());
      engine.stream().synchronize();
      shards.emplace(shard.name, shard);
    });
    gen.restore(state);
  }

  static stint::sharding_options sharding(const gpt::parallelism& layout) {
    stint::sharding_options wanted{gpt::adamw<Engine>::moments(),
                                   stint::dtype_of<typename Engine::real>};
    if (layout.exact) wanted.exact.emplace(batch, gpt::exact_bound / batch);
    return wanted;
  }

  /// The mean over the tokens.
  double loss(const gpt::batch& text) {
    total.clear(std::int64_t(text.sequences()), text.length);
    network.forward(text, total);
    return total.mean();
  }

  /// Also finds that mean's gradient, and sets `norm`. This rank takes its share of the text.
  double differentiate(const gpt::batch& text) {
    total.clear(std::int64_t(text.sequences()), text.length);
    network.forward_backward(text.share(gen.mesh().along("data")), 1 / float(text.inputs.size()),
                             total);
    norm = parameters.gradient_norm(engine.stream());
    return total.mean();
  }

  std::map<std::string, std::vector<float>> gradients() {
    std::map<std::string, std::vector<float>> all;
    for (const auto& [name, shard] : shards) {
      auto& values = all[name] = std::vector<float>(shard.gradient.size());
      engine.device().copy(values.data(), shard.gradient.data(), shard.gradient.size_bytes(),
                           engine.stream());
    }
    engine.stream().synchronize();
    return all;
  }

  /// Takes AdamW's first step, at its peak rate.
  void step() {
    gpt::adamw<Engine>{engine, {.steps = 200}}.update(parameters, 100, static_cast<float>(norm));
    engine.stream().synchronize();
  }

  scratch_dir dir;
  Engine engine{1};
  plain_generation<communicator> gen;
  gpt::model<Engine> model;
  gpt::loss_sum<Engine> total;
  stint::state state;
  stint::sharded_parameters<communicator> parameters;
  gpt::parallel_model<Engine> network;
  std::map<std::string, stint::parameter_shard> shards;
  double norm = 0;
};

}  // namespace test
