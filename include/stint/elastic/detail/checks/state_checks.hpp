#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <map>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include <stint/checkpoint/detail/load/restore_plan.hpp>
#include <stint/core/detail/state_watches.hpp>
#include <stint/elastic/control_group.hpp>
#include <stint/elastic/detail/digests.hpp>
#include <stint/elastic/detail/recovery/shard_metadata.hpp>

// Checks that the program treats its state as it has declared. Each throws `config_error` with the
// names concerned, before a fault can turn the mistake into a wrong result.
namespace stint::detail {

/// By a name, and by the part of the model that it belongs to.
using named_digests = std::map<std::pair<std::string, std::string>, std::uint64_t>;

/// Collective.
inline std::vector<std::string> names_that_differ(control_group& ranks, const named_digests& mine) {
  named_digests seen;
  std::set<std::string> names;
  for (const auto& theirs : ranks.distinct("digests by name", mine)) {
    for (const auto& [key, digest] : theirs) {
      if (seen.emplace(key, digest).first->second != digest) names.insert(key.first);
    }
  }
  return {names.begin(), names.end()};
}

using small_value_copy = std::vector<std::byte> state_contents::small_value::*;

inline named_digests digests_of_small_values(const state_contents& whole, small_value_copy copy) {
  named_digests all;
  for (const auto& [name, value] : whole.small_values) {
    auto bytes = value.value_bits;
    std::ranges::transform(bytes, value.*copy, bytes.begin(), std::bit_and{});
    all[{name, ""}] = hash_of(bytes);
  }
  return all;
}

/// Collective. A restore gives all ranks one rank's small values.
inline void require_equal_small_values(control_group& ranks, const state_contents& whole,
                                       small_value_copy copy) {
  const auto names = names_that_differ(ranks, digests_of_small_values(whole, copy));
  if (names.empty()) return;
  throw config_error{"the ranks differ in " + name_some(names) +
                     ", but a small value is the same on all; derive a rank's own value from a "
                     "shared one, or add it as a tensor with a region for each rank"};
}

/// Collective.
inline std::vector<std::string> replicas_that_differ(control_group& ranks,
                                                     const state_contents& whole,
                                                     const mesh& layout, copier& device) {
  named_digests mine;
  for (const auto& [part, blocks] : replicated_parts(whole.blocks, layout)) {
    for (const auto& each : blocks) mine[{each.name, part}] += digest_of({each}, device);
  }
  return names_that_differ(ranks, mine);
}

/// Collective.
inline void require_equal_replicas(control_group& ranks, const state_contents& whole,
                                   const mesh& layout, copier& device, const std::string& remedy) {
  const auto names = replicas_that_differ(ranks, whole, layout, device);
  if (names.empty()) return;
  throw config_error{"in the first steps, ranks that should hold the same values differ in " +
                     name_some(names) + "; " + remedy};
}

/// Ranks that `split_over` tells apart would be healed from each other if they named the same
/// piece.
inline void require_distinct_pieces(const state_contents& whole, const mesh& layout,
                                    const std::vector<shard_metadata>& all_metadata) {
  std::multimap<std::string_view, const block*> split;
  for (const auto& each : whole.blocks) {
    if (!each.split_over.empty() && each.bytes() > 0) split.emplace(each.name, &each);
  }
  for (const auto& owner : all_metadata) {
    std::set<std::vector<std::string>> checked;
    for (const auto& theirs : owner.entries) {
      for (auto [mine, end] = split.equal_range(theirs.name); mine != end; ++mine) {
        const auto& axes = mine->second->split_over;
        if (mine->second->region != theirs.region || !checked.insert(axes).second) continue;
        const auto other = std::ranges::find_if_not(
            owner.ranks, [&](int rank) { return layout.shares_coordinates(rank, axes); });
        if (other == owner.ranks.end()) continue;
        throw config_error{"ranks that split_over tells apart hold the same region of '" +
                           theirs.name + "'; give each its own name, or its own region"};
      }
    }
  }
}

[[noreturn]] inline void refuse_moved_vector(const std::string& name) {
  throw config_error{"the vector behind '" + name +
                     "' has grown or been given other memory, which the state does not know; size "
                     "it before `add`, and copy into it instead of assigning or swapping"};
}

inline void require_vector_in_place(const state_contents& whole, const std::string& name) {
  const auto found = whole.vectors.find(name);
  if (found == whole.vectors.end() || !found->second.is_lasting()) return;
  if (found->second.other_memory() != nullptr) refuse_moved_vector(name);
}

inline void require_vectors_in_place(const state_contents& whole) {
  for (const auto& [name, vector] : whole.vectors) require_vector_in_place(whole, name);
}

}  // namespace stint::detail
