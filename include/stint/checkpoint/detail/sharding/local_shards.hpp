#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include <stint/checkpoint/detail/sharding/shard_map.hpp>
#include <stint/core/mesh.hpp>

// Describes one rank's blocks as groups and rules.
namespace stint::detail {

/// The named axes that have more than one rank, outermost first.
inline std::vector<strided_axis> strided_axes(const mesh& ranks,
                                              const std::vector<std::string>& named) {
  std::vector<strided_axis> found;
  for (const auto& [name, size] : ranks.axes()) {
    if (size > 1 && std::ranges::count(named, name) > 0)
      found.push_back({ranks.stride_of(name), size});
  }
  std::ranges::sort(found, std::greater{});
  return found;
}

/// A piece set in this process's memory, with a block for each tensor of its group.
struct local_set : piece_set {
  std::vector<const block*> blocks{};
  std::size_t ordinal = 0;  ///< Among the sets of its group.
};

/// One rank's part of a `shard_map`, and where its pieces are. The blocks must outlive it.
class local_shards {
 public:
  local_shards() = default;

  /// The blocks of one tensor must follow each other.
  local_shards(std::span<const block* const> blocks, const mesh& ranks) {
    std::map<tensor, std::vector<tensor>, decltype(&comes_before)> alike{comes_before};
    std::vector<tensor>* last = nullptr;
    for (auto first = blocks.begin(); first != blocks.end();) {
      const auto end = std::find_if(
          first + 1, blocks.end(), [&](const block* each) { return each->name != (*first)->name; });
      const tensor one{std::exchange(first, end), end};
      if (last == nullptr || !std::ranges::equal(last->back(), one, {}, form_of, form_of))
        last = &alike[one];
      last->push_back(one);
    }
    for (const auto& [first, tensors] : alike) add_group(tensors, ranks);
  }

  shard_map map;
  std::vector<local_set> sets;

 private:
  using tensor = std::span<const block* const>;

  /// Tensors are alike if they differ only in their names and contents.
  static constexpr auto form_of = [](const block* part) {
    return std::tie(part->region.extents, part->region.offsets, part->shape, part->type,
                    part->on_host, part->split_over);
  };

  static bool comes_before(tensor one, tensor other) {
    return std::ranges::lexicographical_compare(one, other, {}, form_of, form_of);
  }

  void add_group(const std::vector<tensor>& tensors, const mesh& ranks) {
    const auto first = tensors[0];
    std::vector<std::string> names;
    names.reserve(tensors.size());
    for (const auto& each : tensors) names.push_back(each[0]->name);
    auto group = tensor_group::of(first[0]->type, first[0]->shape, std::move(names));
    const auto id = group.id;
    map.groups[id] = std::move(group);

    const auto slice = as_slice(id, first);
    if (slice) add_rule(*slice, *first[0], ranks);
    for (std::size_t i = 0; i < first.size(); ++i) {
      const auto& region = first[i]->region;
      auto& set = sets.emplace_back(local_set{{id, region}, {}, i});
      set.blocks.reserve(tensors.size());
      for (const auto& each : tensors) set.blocks.push_back(each[i]);
      if (!slice && first[i]->bytes() > 0)
        add_rule({id, region.offsets, region.extents}, *first[i], ranks);
    }
  }

  /// The blocks as a flat range, if they were given as one.
  static std::optional<shard_rule> as_slice(std::uint64_t group, tensor blocks) {
    const auto& outer = blocks[0]->sliced;
    if (!outer || blocks[0]->bytes() == 0) return std::nullopt;
    const auto begin = index_in(*outer, blocks[0]->region.offsets);
    auto end = begin;
    for (const auto* each : blocks) end += volume(each->region.extents);
    const auto is_same = [](const box& part, const block* each) { return part == each->region; };
    if (!std::ranges::equal(boxes_within(*outer, {begin, end}), blocks, is_same))
      return std::nullopt;
    return shard_rule{.group = group,
                      .offsets = outer->offsets,
                      .extents = outer->extents,
                      .slice = {begin, end}};
  }

  /// Turns this rank's part into the rule that its neighbours are most likely to follow. Any choice
  /// is true of this rank, so a poor one only makes the map longer.
  void add_rule(shard_rule mine, const block& part, const mesh& ranks) {
    const auto axes = strided_axes(ranks, part.split_over);
    if (!axes.empty() && !part.shape.empty()) {
      const auto parts_along = [&](std::size_t d) { return part.shape[d] / mine.extents[d]; };
      for (std::size_t d = 1; d < part.shape.size(); ++d) {
        if (parts_along(d) > parts_along(mine.dimension)) mine.dimension = d;
      }
      mine.axis = std::ranges::max(axes, {}, &strided_axis::size);
      // The axes may act as one, perhaps without outer ones that choose the tensor, as a pipeline's
      // does. An even division then has its origin at 0, or at the remainder.
      const auto total = mine.slice.empty() ? part.shape[mine.dimension] : volume(mine.extents);
      for (std::size_t outer = 0; outer + 1 < axes.size(); ++outer) {
        const auto span = axes[outer].stride * axes[outer].size;
        const strided_axis joint{axes.back().stride, std::max(span / axes.back().stride, 1)};
        const auto origin = mine.moved_by(-joint.index_of(ranks.rank())).origin();
        const bool is_axis = ranks.size() % (joint.stride * joint.size) == 0;
        if (!is_axis || (origin != 0 && origin != total % joint.size)) continue;
        mine.axis = joint;
        break;
      }
    }
    map.rules[mine.moved_by(-mine.axis.index_of(ranks.rank()))] =
        range_set::of(mine.axis.place_of(ranks.rank()));
  }
};

}  // namespace stint::detail
