#pragma once

#include <algorithm>
#include <vector>

#include <stint/topology/detail/placement/tie_breaking.hpp>
#include <stint/topology/detail/placement/traffic_search.hpp>

namespace stint::detail {

/// Replaces the positions of a small job's ranks, if a search finds some with less traffic.
inline void refine(const slot_tree& tree, const topology::request& wanted,
                   std::vector<int>& ranks) {
  constexpr int most_slots = 128;
  const int size = count_of(ranks);
  if (size > traffic_search::most_ranks || tree.size() > most_slots) return;
  const auto is_on_first_host = [&](int each) {
    return tree.host_at(each) == tree.host_at(ranks[0]);
  };
  if (std::ranges::all_of(ranks, is_on_first_host) || !hop_table::can_hold(tree)) return;
  const hop_table table{tree};
  const auto axes = rings_by_priority(wanted, size);
  // For a single free ring in a tree, the knapsack is exact.
  if (axes.size() == 1 && wanted.confined == 1 && table.follows_tree()) return;

  auto hosts = ranks;
  for (int& each : hosts) each = table.host_at(each);
  // Spares that were asked for outweigh traffic, so each domain keeps its number of them.
  hop_table::by_host quotas{};
  if (wanted.spares > 0) {
    for (const int each : hosts) ++quotas[table.at(each).domain];
  } else {
    for (int each = 0; each < table.size(); ++each)
      quotas[table.at(each).domain] += table.at(each).size;
  }
  const auto better = traffic_search{table, axes, wanted.confined, quotas}.improve(hosts);
  if (better != hosts)
    ranks = tie_breaking{tree, table, axes, wanted.confined, quotas}.assign(better);
}

}  // namespace stint::detail
