#pragma once

#include <algorithm>
#include <cstdint>
#include <map>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include <stint/checkpoint/detail/load/mismatch.hpp>
#include <stint/core/detail/state_watches.hpp>
#include <stint/core/state.hpp>
#include <stint/elastic/control_group.hpp>
#include <stint/elastic/detail/digests.hpp>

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
    if (value.value_bits != nullptr)
      all[{name, ""}] = hash_of(value.value_bits((value.*copy).data()));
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
  named_digests of_parts;
  for (const auto& [part, blocks] : replicated_parts(whole.blocks, layout)) {
    for (const auto& each : blocks) {
      const auto digest = digest_of({each}, device);
      mine[{each.name, part}] += digest;
      of_parts[{part, ""}] += digest;
    }
  }
  // A few parts say enough, and the tensors of thousands would be too many to exchange.
  auto parts = names_that_differ(ranks, of_parts);
  parts.resize(std::min<std::size_t>(parts.size(), 8));
  std::erase_if(mine,
                [&](auto& each) { return std::ranges::count(parts, each.first.second) == 0; });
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

/// A process that has been given another part of the model must not go on with its old tensors.
inline void require_new_layout(const state_contents& whole, const mesh& before, const mesh& now) {
  if (before.size() != now.size() || whole.blocks.held().size() != whole.blocks.size()) return;
  for (const auto& each : whole.blocks) {
    for (const auto& axis : each.split_over) {
      if (each.bytes() == 0 || before.along(axis) == now.along(axis)) continue;
      throw config_error{"this process was rank " + std::to_string(before.rank()) +
                         " and is now rank " + std::to_string(now.rank()) + ", but has left '" +
                         each.name +
                         "' and all its other tensors as they were; in each generation, remove and "
                         "add those whose place along '" +
                         axis + "' has changed"};
    }
  }
}

[[noreturn]] inline void refuse_moved_vector(const std::string& name) {
  throw config_error{"the vector behind '" + name +
                     "' has grown or been given other memory, which the state does not know; size "
                     "it before `add`, and copy into it instead of assigning or swapping"};
}

inline void require_memory_in_place(const state_contents& whole, const std::string& name) {
  if (const auto lent = whole.borrowed.find(name); lent != whole.borrowed.end() && lent->second()) {
    throw config_error{"the program no longer uses the memory of '" + name +
                       "', which the state does not know; change the tensor in place instead of "
                       "assigning another"};
  }
  const auto found = whole.vectors.find(name);
  if (found == whole.vectors.end() || !found->second.is_lasting()) return;
  if (found->second.other_memory() != nullptr) refuse_moved_vector(name);
}

inline void require_memory_in_place(const state_contents& whole) {
  for (const auto& [name, is_abandoned] : whole.borrowed) require_memory_in_place(whole, name);
  for (const auto& [name, vector] : whole.vectors) require_memory_in_place(whole, name);
}

}  // namespace stint::detail
