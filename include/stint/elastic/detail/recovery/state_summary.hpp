#pragma once

#include <algorithm>
#include <cstdint>
#include <iterator>
#include <string>
#include <vector>

#include <stint/checkpoint/detail/load/mismatch.hpp>
#include <stint/core/detail/json.hpp>
#include <stint/core/state.hpp>
#include <stint/elastic/control_group.hpp>

// What ranks tell each other of their states before a restore. It names no tensor, and a restore
// that has nothing to move needs no more.
namespace stint::detail {

struct state_summary {
  static constexpr version nothing{-1, -1};

  version at = nothing;  ///< Of the held blocks.
  bool is_whole = false;
  bool is_split = false;
  std::uint64_t replicated_names = 0;  ///< A sum of their hashes.
  fingerprint data_order{};

  static state_summary of(const state_contents& whole) {
    const auto& blocks = whole.blocks;
    const bool holds_any = blocks.empty() ? whole.confirmed_in > 0 : !blocks.held().empty();
    state_summary mine{holds_any ? whole.at : nothing, blocks.is_all_held()};
    const std::string* last = nullptr;
    for (const auto& each : blocks) {
      mine.is_split = mine.is_split || !each.split_over.empty();
      if (each.split_over.empty() && (last == nullptr || *last != each.name))
        mine.replicated_names += hash_of(std::as_bytes(std::span{each.name}));
      last = &each.name;
    }
    mine.data_order = whole.data_order();
    return mine;
  }
};

template <class Io>
void fields(Io io, state_summary& summary) {
  fields(io, summary.at);
  io("is_whole", summary.is_whole);
  io("is_split", summary.is_split);
  io("replicated_names", summary.replicated_names);
  io("data_order", summary.data_order);
}

using summaries = std::vector<ranks_with<state_summary>>;

/// Collective. A process with another model than `reference` must fail alone, before its gaps send
/// everybody back to a checkpoint.
inline void require_same_replicated_tensors(control_group& ranks, const summaries& all,
                                            const summaries::value_type& reference,
                                            const state_contents& whole) {
  const auto names_of = [](const auto& each) { return each.value.replicated_names; };
  if (std::ranges::count(all, names_of(reference), names_of) == std::ssize(all)) return;
  std::vector<std::string> mine;
  for (const auto& each : whole.blocks) {
    if (each.split_over.empty() && (mine.empty() || mine.back() != each.name))
      mine.push_back(each.name);
  }
  std::ranges::sort(mine);
  const int other = reference.ranks.front();
  const auto theirs = ranks.max("the replicated tensors",
                                ranks.rank() == other ? mine : std::vector<std::string>{});
  std::vector<std::string> different;
  std::ranges::set_symmetric_difference(mine, theirs, std::back_inserter(different));
  if (different.empty()) return;
  throw config_error{"this rank and rank " + std::to_string(other) + " do not both have " +
                     name_some(different)};
}

/// Ranks that deal different samples would each train on a part of another batch.
inline void require_same_data_order(const summaries::value_type& reference,
                                    const state_contents& whole) {
  const auto others = differences(reference.value.data_order, whole.data_order());
  if (others.empty()) return;
  throw config_error{"rank " + std::to_string(reference.ranks.front()) +
                     " has other data than this rank, or another order: " + others +
                     "; give all ranks the same files and the same seed"};
}

}  // namespace stint::detail
