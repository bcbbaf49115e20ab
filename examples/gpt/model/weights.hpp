// The model's parameters: their names and shapes, how ranks cut them, and their initial values.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <random>
#include <string>
#include <vector>

#include <stint/metrics/mfu.hpp>

#include "gpt/model/parts.hpp"
#include "gpt/model/tensor_parallel.hpp"

namespace gpt {

/// Initial values are normally distributed, or all equal if the deviation is 0.
struct distribution {
  float mean = 0;
  float deviation = 0;
};

/// One tensor of weights. For GPT-2, `name` and `shape` are Hugging Face's.
struct parameter {
  std::string name;
  stint::dims shape;
  distribution initial{};
  cut split{};

  std::int64_t size() const {
    std::int64_t product = 1;
    for (const auto extent : shape) product *= extent;
    return product;
  }
};

/// In the order in which the model takes them. The embedding and the head have the same.
inline std::vector<parameter> parameters_of(part which, const architecture& shape) {
  const auto n = [](std::size_t size) { return static_cast<std::int64_t>(size); };
  const auto w = n(shape.width);
  const auto experts = n(shape.experts);
  constexpr distribution usual{0, 0.02F};
  const distribution into_residual{0, usual.deviation / std::sqrt(2 * float(shape.layers))};

  std::vector<parameter> all;
  const auto norm = [&](const std::string& name) {
    all.push_back({name + ".weight", {w}, {.mean = 1}});
    all.push_back({name + ".bias", {w}});
  };
  const auto fan_out = [&](const std::string& name, std::int64_t outputs, std::size_t sections) {
    all.push_back({name + ".weight", {w, outputs}, usual, {1, sections}});
    all.push_back({name + ".bias", {outputs}, {}, {0, sections}});
  };
  const auto fan_in = [&](const std::string& name, std::int64_t inputs) {
    all.push_back({name + ".weight", {inputs, w}, into_residual, {0, 1}});
    all.push_back({name + ".bias", {w}});
  };
  const auto of_experts = [&](const std::string& name, std::int64_t inputs, std::int64_t outputs,
                              distribution initial) {
    all.push_back({name + ".weight", {experts, inputs, outputs}, initial, {0, 1}});
    all.push_back({name + ".bias", {experts, outputs}, {}, {0, 1}});
  };

  const auto h = "h." + std::to_string(which.layer);
  if (which.what == part::block) {
    norm(h + ".ln_1");
    fan_out(h + ".attn.c_attn", 3 * w, 3);
    fan_in(h + ".attn.c_proj", w);
    norm(h + ".ln_2");
    if (experts > 0) {
      all.push_back({h + ".router.weight", {w, experts}, usual});
    } else {
      fan_out(h + ".mlp.c_fc", 4 * w, 1);
      fan_in(h + ".mlp.c_proj", 4 * w);
    }
  } else if (which.what == part::experts) {
    of_experts(h + ".experts.c_fc", w, 4 * w, usual);
    of_experts(h + ".experts.c_proj", 4 * w, w, into_residual);
  } else {
    all.push_back({"wte.weight", {n(shape.vocabulary), w}, usual});
    all.push_back({"wpe.weight", {n(shape.context), w}, usual});
    norm("ln_f");
  }
  return all;
}

/// Of the whole model, with only the experts that a token meets.
inline double flops_per_token(const architecture& shape) {
  const auto n = [](std::size_t size) { return static_cast<std::int64_t>(size); };
  const auto count = [&](part::kind what) {
    std::int64_t total = 0;
    for (const auto& each : parameters_of({what}, shape)) total += each.size();
    return total;
  };
  const auto of_experts =
      shape.experts > 0 ? count(part::experts) / n(shape.experts) * n(shape.top_k()) : 0;
  const auto active = count(part::head) - n(shape.context * shape.width) +
                      n(shape.layers) * (count(part::block) + of_experts);
  return stint::flops_per_token({active, n(shape.layers), n(shape.width), n(shape.context)});
}

/// Draws a whole parameter from the seed and its name alone, and gives those boxes of it. Only a
/// matrix may be cut in another dimension than its first.
inline std::vector<float> draw(const parameter& wanted, const std::vector<stint::box>& boxes,
                               std::uint64_t seed) {
  const auto [mean, deviation] = wanted.initial;
  std::vector<float> whole(static_cast<std::size_t>(wanted.size()), mean);
  if (deviation > 0) {
    const auto key = std::to_string(seed) + wanted.name;
    std::seed_seq seeds(key.begin(), key.end());
    std::mt19937_64 random{seeds};
    std::normal_distribution<float> normal{mean, deviation};
    std::ranges::generate(whole, [&] { return normal(random); });
  }
  const auto row_size = wanted.size() / wanted.shape[0];
  std::vector<float> values;
  for (const auto& [offsets, extents] : boxes) {
    const bool is_matrix = offsets.size() == 2;
    for (auto row = offsets[0]; row < offsets[0] + extents[0]; ++row) {
      const auto first = whole.begin() + row * row_size + (is_matrix ? offsets[1] : 0);
      values.insert(values.end(), first, first + (is_matrix ? extents[1] : row_size));
    }
  }
  return values;
}

}  // namespace gpt
