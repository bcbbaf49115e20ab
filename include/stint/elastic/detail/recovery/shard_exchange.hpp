#pragma once

#include <algorithm>
#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <stint/checkpoint/detail/load/shard_locator.hpp>
#include <stint/checkpoint/detail/sharding/local_shards.hpp>
#include <stint/core/state.hpp>
#include <stint/elastic/control_group.hpp>

// Lets every rank know which rank has which piece.
namespace stint::detail {

/// Collective. Merges all ranks' maps on the way up the control tree, where equal rules become one.
/// A group's names are sent only if some rank lacks them, and then by one rank.
inline shard_map merge_maps(control_group& ranks, const std::string& tag, const shard_map& mine) {
  constexpr char group_mark = 'g';
  constexpr char rule_mark = 'r';
  vote_set vote;
  for (const auto& [id, group] : mine.groups)
    vote.answers[group_mark + pack(id)] = range_set::of(ranks.rank()).edges;
  for (const auto& [rule, places] : mine.rules) vote.answers[rule_mark + pack(rule)] = places.edges;

  shard_map all{mine.groups};
  bool does_any_lack_names = false;
  std::vector<tensor_group> to_tell;
  for (auto& [answer, edges] : ranks.round(tag, std::move(vote)).answers) {
    const auto value = std::string_view{answer}.substr(1);
    if (answer[0] == rule_mark) {
      all.rules[unpack<shard_rule>(value)] = {std::move(edges)};
    } else if (edges != std::vector{0, ranks.size()}) {
      does_any_lack_names = true;
      if (edges[0] == ranks.rank()) to_tell.push_back(mine.groups.at(unpack<std::uint64_t>(value)));
    }
  }
  if (!does_any_lack_names) return all;
  for (auto& told : ranks.distinct(tag, to_tell)) {
    for (auto& group : told) {
      const auto id = group.id;
      all.groups.try_emplace(id, std::move(group));
    }
  }
  return all;
}

/// Some blocks of each rank's: this rank's own, and the map of all.
struct exchanged_shards {
  /// Collective.
  exchanged_shards(control_group& ranks, const std::string& tag, const mesh& layout,
                   std::span<const block* const> blocks)
      : mine{blocks, layout}, all{merge_maps(ranks, tag, mine.map)} {}

  local_shards mine;
  shard_map all;
};

/// Ranks that `split_over` tells apart would be healed from each other if they named the same
/// piece.
inline void require_distinct_pieces(const state_contents& whole, const mesh& layout,
                                    const shard_map& all) {
  const block* checked = nullptr;
  shard_locator locator{
      all, [&](const source_set& set, const std::vector<int>& holders) {
        const auto is_replica = [&](int rank) {
          return layout.shares_coordinates(rank, checked->split_over);
        };
        if (set.region != checked->region || std::ranges::all_of(holders, is_replica)) return;
        throw config_error{"ranks that split_over tells apart hold the same region of '" +
                           checked->name + "'; give each its own name, or its own region"};
      }};
  std::vector<source> unused;
  for (const auto& each : whole.blocks) {
    checked = &each;
    unused.clear();
    if (!each.split_over.empty()) locator.find(each.name, each, unused);
  }
}

}  // namespace stint::detail
