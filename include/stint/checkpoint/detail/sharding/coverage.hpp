#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include <stint/checkpoint/detail/load/mismatch.hpp>
#include <stint/checkpoint/detail/sharding/shard_map.hpp>
#include <stint/core/error.hpp>

// Checks that the pieces of a checkpoint hold every element of every tensor exactly once.
namespace stint::detail {

/// The program's use of its state would spoil every later save too, as regions do that leave a gap.
struct state_error : config_error {
  using config_error::config_error;
};

/// A sum over boxes that is the same for all ways to tile a region, and for nothing else except by
/// chance. Each element counts with a pseudo-random weight, chosen so that the weights within a box
/// telescope to a product of one difference for each dimension.
struct coverage {
  std::uint64_t weight = 0;
  std::uint64_t elements = 0;

  static coverage of(const box& part) {
    coverage one{1, static_cast<std::uint64_t>(volume(part.extents))};
    for (std::size_t d = 0; d < part.offsets.size(); ++d) {
      const auto up_to = [d](std::int64_t edge) {
        return hash_with(d, std::as_bytes(std::span{&edge, 1}));
      };
      one.weight *= up_to(part.offsets[d] + part.extents[d]) - up_to(part.offsets[d]);
    }
    return one;
  }

  void operator+=(const coverage& other) {
    weight += other.weight;
    elements += other.elements;
  }

  bool operator==(const coverage&) const = default;
};

inline void require_exact_cover(const shard_map& stored) {
  std::map<std::string_view, std::pair<const tensor_group*, coverage>> tensors;
  for (const auto& [id, group] : stored.groups) {
    coverage sum;
    stored.for_each_piece(id, whole_box(group.shape),
                          [&](const box& part, int /*rank*/) { sum += coverage::of(part); });
    for (const auto& name : group.names()) {
      auto& [first, total] = tensors.try_emplace(name, &group, coverage{}).first->second;
      total += sum;
      if (first->type == group.type && first->shape == group.shape) continue;
      throw state_error{"tensor '" + name + "' is " + tensor_form::of(*first).text() +
                        " on one rank but " + tensor_form::of(group).text() + " on another"};
    }
  }
  std::vector<std::string> gaps;
  for (const auto& [name, found] : tensors) {
    const auto whole = coverage::of(whole_box(found.first->shape));
    if (found.second.elements > whole.elements) {
      throw state_error{"the ranks' regions of '" + std::string{name} + "' overlap"};
    }
    if (found.second != whole) gaps.emplace_back(name);
  }
  if (gaps.empty()) return;
  throw state_error{"no rank holds part of " + name_some(gaps) +
                    "; check the regions and split_over"};
}

}  // namespace stint::detail
