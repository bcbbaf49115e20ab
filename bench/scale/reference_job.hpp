#pragma once

#include <fmt/core.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include <stint/core/mesh.hpp>
#include <stint/core/state.hpp>

#include "rank_meter.hpp"

// The state of Llama 3 70B with Adam. Names and rows are the real ones, but a row is a few bytes.
namespace scale {

enum class parallelism : std::uint8_t { fsdp, hsdp, tp_fsdp, flat, replicated };

struct tensor {
  /// The dimension that tensor parallelism divides.
  enum class split : std::uint8_t { none, rows, columns };

  std::string name;
  std::int64_t rows;
  split by_tensor_ranks;
};

/// The first `count` tensors: each parameter, followed by its two moments.
inline std::vector<tensor> llama_tensors(std::size_t count) {
  using enum tensor::split;
  const std::vector<tensor> layer{
      {"self_attn.q_proj", 8192, rows},        {"self_attn.k_proj", 1024, rows},
      {"self_attn.v_proj", 1024, rows},        {"self_attn.o_proj", 8192, columns},
      {"mlp.gate_proj", 28672, rows},          {"mlp.up_proj", 28672, rows},
      {"mlp.down_proj", 8192, columns},        {"input_layernorm", 8192, none},
      {"post_attention_layernorm", 8192, none}};
  std::vector<tensor> all;
  const auto add = [&](const std::string& module, const tensor& like) {
    for (const auto* name : {"{}.weight", "optimizer.state.{}.weight.exp_avg",
                             "optimizer.state.{}.weight.exp_avg_sq"}) {
      all.push_back(
          {fmt::format(fmt::runtime(name), module + like.name), like.rows, like.by_tensor_ranks});
    }
  };
  add("model.", {"embed_tokens", 128256, rows});
  for (int number = 0; number < 80; ++number) {
    for (const auto& each : layer) add(fmt::format("model.layers.{}.", number), each);
  }
  add("model.", {"norm", 8192, none});
  add("", {"lm_head", 128256, rows});
  all.resize(std::min(count, all.size()));
  return all;
}

/// Which part of which tensor each rank holds.
struct reference_job {
  static constexpr int tensor_ranks = 4;

  std::vector<tensor> tensors;
  parallelism kind;
  int shard_ranks;  ///< Of one replica, under HSDP.

  std::vector<stint::axis> axes() const {
    if (kind == parallelism::hsdp) return {{"data"}, {"shard", shard_ranks}};
    if (kind == parallelism::tp_fsdp) return {{"data"}, {"tensor", tensor_ranks}};
    return {{"data"}};
  }

  /// By the tensors' places. A rank has no layout for a tensor that its flat range misses.
  std::vector<std::optional<stint::layout>> layouts(const stint::mesh& ranks) const {
    if (kind == parallelism::flat) return flat_layouts(ranks.along("data"));
    std::vector<std::optional<stint::layout>> all;
    all.reserve(tensors.size());
    for (const auto& each : tensors) all.emplace_back(layout_of(each, ranks));
    return all;
  }

 private:
  /// Narrows a box as `torch.chunk` does: equal parts, rounded up, so the last ranks may get none.
  static void chunk(stint::box& part, std::size_t dimension, stint::position place) {
    const auto whole = part.extents[dimension];
    const auto each = (whole + place.count - 1) / place.count;
    const auto begin = std::min(whole, each * place.index);
    part.offsets[dimension] += begin;
    part.extents[dimension] = std::min(each, whole - begin);
  }

  stint::layout layout_of(const tensor& whole, const stint::mesh& ranks) const {
    // Thousands of whole copies have to fit.
    if (kind == parallelism::replicated) return {{whole.rows / 1024, 1}};
    const bool has_tensor_axis =
        kind == parallelism::tp_fsdp && whole.by_tensor_ranks != tensor::split::none;
    const bool splits_columns = has_tensor_axis && whole.by_tensor_ranks == tensor::split::columns;
    const stint::dims shape{whole.rows, splits_columns ? tensor_ranks : 1};
    stint::box part{{0, 0}, shape};
    std::vector<std::string> over{kind == parallelism::hsdp ? "shard" : "data"};
    if (has_tensor_axis)
      chunk(part, splits_columns ? 1 : 0, ranks.along(over.emplace_back("tensor")));
    chunk(part, 0, ranks.along(over.front()));
    return {shape, part, over};
  }

  /// As ZeRO: the parameters lie one after another, and so does each moment. Rows of several bytes
  /// let a range begin and end within one.
  std::vector<std::optional<stint::layout>> flat_layouts(stint::position place) const {
    constexpr std::int64_t columns = 3;
    constexpr std::size_t buffers = 3;
    std::vector<std::optional<stint::layout>> all(tensors.size());
    for (std::size_t first = 0; first < buffers; ++first) {
      std::int64_t total = 0;
      for (auto i = first; i < tensors.size(); i += buffers) total += tensors[i].rows * columns;
      auto [begin, end] = place.share_of(total);
      for (auto i = first; i < tensors.size(); i += buffers) {
        const auto size = tensors[i].rows * columns;
        const stint::flat_range mine{std::max<std::int64_t>(begin, 0), std::min(end, size)};
        if (mine.begin < mine.end) all[i] = {{tensors[i].rows, columns}, mine, {"data"}};
        begin -= size;
        end -= size;
      }
    }
    return all;
  }
};

/// One rank's memory. Each element is a function of its tensor, its global index and the step.
/// Neither the memory nor the work on it counts as the rank's.
class rank_memory {
 public:
  rank_memory(const reference_job& job, stint::mesh ranks) : job_{&job}, ranks_{std::move(ranks)} {
    const rank_meter::paused pause;
    for_each_element([&](std::size_t, std::int64_t) { bytes_.emplace_back(); });
  }

  rank_memory(const rank_memory&) = delete;
  rank_memory& operator=(const rank_memory&) = delete;

  ~rank_memory() {
    const rank_meter::paused pause;
    bytes_ = std::vector<std::uint8_t>{};
  }

  void add_to(stint::state& whole) {
    std::span rest{bytes_};
    for (std::size_t i = 0; auto& where : job_->layouts(ranks_)) {
      const auto& name = job_->tensors[i++].name;
      if (!where) continue;
      std::size_t count = 0;
      for_each_index(*where, [&](std::int64_t) { ++count; });
      whole.add(name, rest.first(count), *std::move(where));
      rest = rest.subspan(count);
    }
    whole.add_small("step", step_);
  }

  void fill(std::int64_t step) {
    const rank_meter::paused pause;
    step_ = step;
    auto next = bytes_.begin();
    for_each_element([&](std::size_t i, std::int64_t index) { *next++ = value(i, index, step); });
  }

  /// Throws unless every byte is that step's. Gives their number.
  std::size_t check(std::int64_t step) const {
    const rank_meter::paused pause;
    if (step_ != step) {
      throw stint::error{fmt::format("rank {} has step {}, not {}", ranks_.rank(), step_, step)};
    }
    auto next = bytes_.begin();
    for_each_element([&](std::size_t i, std::int64_t index) {
      if (*next++ == value(i, index, step)) return;
      throw stint::error{fmt::format("element {} of '{}' on rank {} is not that of step {}", index,
                                     job_->tensors[i].name, ranks_.rank(), step)};
    });
    return bytes_.size();
  }

 private:
  static std::uint8_t value(std::size_t tensor, std::int64_t index, std::int64_t step) {
    constexpr std::uint64_t odd = 0x9E3779B97F4A7C15U;
    auto bits = (std::uint64_t(step + 1) << 40U ^ tensor << 24U ^ std::uint64_t(index)) * odd;
    bits = (bits ^ bits >> 32U) * odd;
    return static_cast<std::uint8_t>(bits >> 56U);
  }

  static void for_each_index(const stint::layout& where, const auto& visit) {
    if (const auto* range = std::get_if<stint::flat_range>(&where.region)) {
      for (auto index = range->begin; index < range->end; ++index) visit(index);
      return;
    }
    const auto* part = std::get_if<stint::box>(&where.region);
    const auto [offsets, extents] = part != nullptr ? *part : stint::box{{0, 0}, where.shape};
    for (auto row = offsets[0]; row < offsets[0] + extents[0]; ++row) {
      for (auto column = offsets[1]; column < offsets[1] + extents[1]; ++column)
        visit(row * where.shape[1] + column);
    }
  }

  void for_each_element(const auto& visit) const {
    for (std::size_t i = 0; const auto& where : job_->layouts(ranks_)) {
      if (where) for_each_index(*where, [&](std::int64_t index) { visit(i, index); });
      ++i;
    }
  }

  const reference_job* job_;
  stint::mesh ranks_;
  std::vector<std::uint8_t> bytes_;
  std::int64_t step_ = -1;
};

}  // namespace scale
