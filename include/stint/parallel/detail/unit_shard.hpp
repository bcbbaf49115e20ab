#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <numeric>
#include <span>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#include <stint/core/mesh.hpp>
#include <stint/core/state.hpp>
#include <stint/device/buffer.hpp>
#include <stint/parallel/detail/square_bins.hpp>
#include <stint/parallel/parameters.hpp>

namespace stint::detail {

/// The elements of a parameter that a rank computes with.
inline std::int64_t count_elements(const parameter& given) {
  const auto& [shape, region, split_over, slice] = given.where;
  if (shape.empty() || slice || std::ranges::min(shape) < 0)
    throw config_error{"the parameter '" + given.name + "' needs a shape, and can have no slice"};
  const auto product = [](const dims& extents) {
    return std::accumulate(extents.begin(), extents.end(), std::int64_t{1}, std::multiplies{});
  };
  if (const auto* part = std::get_if<box>(&region)) return product(part->extents);
  if (const auto* range = std::get_if<flat_range>(&region)) return range->end - range->begin;
  const auto* parts = std::get_if<std::vector<box>>(&region);
  if (parts == nullptr) return product(shape);
  std::int64_t total = 0;
  for (const auto& each : *parts) total += product(each.extents);
  return total;
}

inline std::int64_t count_blocks(std::int64_t elements) {
  constexpr auto block = static_cast<std::int64_t>(shard_alignment);
  return (elements + block - 1) / block;
}

/// What training must not lose of one unit on one rank: its shard of the fp32 weights, and of the
/// optimizer's arrays.
///
/// The unit's parameters lie one after another in a flat array, which the ranks divide equally. So
/// one collective moves the whole unit, and nothing has to be packed or unpacked.
class unit_shard {
 public:
  template <device Device>
  unit_shard(const Device& where, parameter_unit given, position place,
             const std::vector<std::string>& array_names)
      : given_{std::move(given)}, place_{place}, array_names_{array_names} {
    constexpr auto block = static_cast<std::int64_t>(shard_alignment);
    std::int64_t blocks = 0;
    for (const auto& each : given_.parameters) {
      const auto count = count_elements(each);
      extents_.push_back({blocks * block, blocks * block + count});
      blocks += count_blocks(count);
    }
    size_ = static_cast<std::size_t>((blocks + place.count - 1) / place.count * block);
    const auto arrays = given_.is_borrowed ? 1 : 1 + array_names.size();
    while (arrays_.size() < arrays) arrays_.emplace_back(where, size_);
  }

  const parameter_unit& given() const { return given_; }
  position place() const { return place_; }
  std::span<const flat_range> extents() const { return extents_; }

  std::size_t size() const { return size_; }
  std::size_t whole_size() const { return size_ * static_cast<std::size_t>(place_.count); }
  view own_part_of(view whole) const { return whole.slice(first(), size_); }

  view weights() const { return arrays_.front(); }
  std::span<const buffer<float>> optimizer_state() const { return std::span{arrays_}.subspan(1); }

  /// One for each parameter that this rank has any of. `gradient` is laid out as `weights` is.
  std::vector<parameter_shard> pieces(const float* gradient) const {
    std::vector<parameter_shard> found;
    const auto begin = static_cast<std::int64_t>(first());
    const auto end = static_cast<std::int64_t>(first() + size_);
    for (std::size_t i = 0; i < extents_.size() && !given_.is_borrowed; ++i) {
      const flat_range held{std::max(begin, extents_[i].begin), std::min(end, extents_[i].end)};
      if (held.begin >= held.end) continue;
      const auto part_of = [&](auto* array) {
        return std::span{array + (held.begin - begin), array + (held.end - begin)};
      };
      auto [name, where] = given_.parameters[i];
      const flat_range range{held.begin - extents_[i].begin, held.end - extents_[i].begin};
      if (!given_.axes.shard.empty()) {
        where.split_over.push_back(given_.axes.shard);
        where.slice = range;
      }
      found.push_back({name, where, range, part_of(arrays_[0].data()), part_of(gradient), {}});
      for (const auto& each : optimizer_state())
        found.back().optimizer_state.push_back(part_of(each.data()));
    }
    return found;
  }

  void add_to(state& whole) {
    const auto add = [&](const std::string& name, view data, const layout& where) {
      whole.add(name, data, where);
      added_.push_back(name);
    };
    for (const auto& each : pieces(arrays_[0].data())) {
      add(each.name, each.weights, each.where);
      for (std::size_t i = 0; i < array_names_.size(); ++i)
        add(array_names_[i] + "." + each.name, each.optimizer_state[i], each.where);
    }
  }

  void remove_from(state& whole) {
    for (const auto& name : std::exchange(added_, {})) whole.remove(name);
  }

 private:
  std::size_t first() const { return size_ * static_cast<std::size_t>(place_.index); }

  parameter_unit given_;
  position place_;
  std::vector<std::string> array_names_;
  std::vector<flat_range> extents_;
  std::size_t size_ = 0;
  std::vector<buffer<float>> arrays_;  ///< The weights, and then the optimizer's.
  std::vector<std::string> added_;
};

}  // namespace stint::detail
