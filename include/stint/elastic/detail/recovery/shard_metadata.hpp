#pragma once

#include <algorithm>
#include <set>
#include <string>
#include <vector>

#include <stint/checkpoint/detail/load/restore_plan.hpp>
#include <stint/core/detail/json.hpp>
#include <stint/core/state.hpp>
#include <stint/elastic/detail/membership/codec.hpp>

namespace stint::detail {

struct offered_piece : piece {
  bool held = false;
  bool replicated = false;
};

/// Which pieces of which tensors a rank has, and at which step. Ranks exchange it before a restore.
struct shard_metadata {
  static constexpr version nothing{-1, -1};

  version at = nothing;  ///< Of the held entries.
  std::vector<offered_piece> entries{};
  fingerprint data_order{};
  std::vector<int> ranks{};  ///< Who said this. Not sent.

  bool is_whole_at(version wanted) const {
    return at == wanted && std::ranges::all_of(entries, &offered_piece::held);
  }

  void add_names_to(std::set<std::string>& names, bool only_replicated) const {
    for (const auto& each : entries) {
      if (each.replicated || !only_replicated) names.insert(each.name);
    }
  }
};

template <class Io>
void fields(Io io, offered_piece& part) {
  fields(io, static_cast<piece&>(part));
  io("held", part.held);
  io("replicated", part.replicated);
}

template <class Io>
void fields(Io io, shard_metadata& all) {
  io("generation", all.at.generation);
  io("step", all.at.step);
  io("entries", all.entries);
  io("data_order", all.data_order);
}

/// What a process still has that has lost its rank.
struct spare_metadata {
  endpoint where{};
  shard_metadata held{};
};

template <class Io>
void fields(Io io, spare_metadata& spare) {
  io("where", spare.where);
  io("held", spare.held);
}

inline shard_metadata metadata_of(const state_contents& whole) {
  shard_metadata mine;
  mine.data_order = whole.data_order();
  if (whole.blocks.empty() && whole.confirmed_in > 0) mine.at = whole.at;
  for (const auto& each : whole.blocks) {
    mine.entries.push_back({each, each.held, each.split_over.empty()});
    if (each.held) mine.at = whole.at;
  }
  return mine;
}

/// A process with another model must fail alone, before its gaps send everybody back to a
/// checkpoint.
inline void require_same_replicated_tensors(const shard_metadata& reference,
                                            const state_contents& whole) {
  std::set<std::string> mine;
  std::set<std::string> theirs;
  metadata_of(whole).add_names_to(mine, true);
  reference.add_names_to(theirs, true);
  std::vector<std::string> different;
  std::ranges::set_symmetric_difference(mine, theirs, std::back_inserter(different));
  if (different.empty()) return;
  throw config_error{"this rank and rank " + std::to_string(reference.ranks.front()) +
                     " do not both have " + name_some(different)};
}

/// Ranks that deal different samples would each train on a part of another batch.
inline void require_same_data_order(const shard_metadata& reference, const state_contents& whole) {
  const auto others = differences(reference.data_order, whole.data_order());
  if (others.empty()) return;
  throw config_error{"rank " + std::to_string(reference.ranks.front()) +
                     " has other data than this rank, or another order: " + others +
                     "; give all ranks the same files and the same seed"};
}

}  // namespace stint::detail
