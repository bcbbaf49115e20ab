#pragma once

#include <algorithm>
#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include <stint/checkpoint/detail/load/shard_locator.hpp>
#include <stint/checkpoint/detail/sharding/local_shards.hpp>
#include <stint/core/state.hpp>
#include <stint/elastic/control_group.hpp>

// Lets every rank know which rank has which piece.
namespace stint::detail {

/// Collective. Merges all ranks' maps on the way up the control tree, where equal rules become one.
/// A group's names are sent only if some rank has them neither in `mine` nor in `known`, and then
/// by one rank.
inline shard_map merge_maps(control_group& ranks, const std::string& tag, const shard_map& mine,
                            const shard_map& known) {
  constexpr char known_group = 'k';
  constexpr char used_group = 'u';
  constexpr char rule = 'r';
  const auto self = range_set::of(ranks.rank()).edges;
  auto groups = known.groups;
  groups.insert(mine.groups.begin(), mine.groups.end());
  vote_set vote;
  for (const auto& [id, group] : groups) vote.answers[known_group + pack(id)] = self;
  for (const auto& [id, group] : mine.groups) vote.answers[used_group + pack(id)] = self;
  for (const auto& [each, places] : mine.rules) vote.answers[rule + pack(each)] = places.edges;

  shard_map all;
  bool does_any_lack_names = false;
  std::vector<tensor_group> to_tell;
  auto answers = ranks.round(tag, std::move(vote)).answers;
  for (auto& [answer, edges] : answers) {
    const auto value = answer.substr(1);
    if (answer[0] == rule) all.rules[unpack<shard_rule>(value)] = {std::move(edges)};
    if (answer[0] != used_group) continue;
    const auto group = groups.find(unpack<std::uint64_t>(value));
    if (group != groups.end()) all.groups.insert(*group);
    const auto& knowers = answers.at(known_group + value);
    if (knowers == std::vector{0, ranks.size()}) continue;
    does_any_lack_names = true;
    if (knowers[0] == ranks.rank()) to_tell.push_back(group->second);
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
  std::shared_ptr<const local_shards> mine;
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
