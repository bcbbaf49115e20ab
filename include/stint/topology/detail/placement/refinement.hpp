#pragma once

#include <algorithm>
#include <optional>
#include <utility>
#include <vector>

#include <stint/topology/detail/placement/hop_table.hpp>
#include <stint/topology/detail/placement/traffic_search.hpp>

// Improves a small job's placement: the search chooses each rank's host, and swaps its slot.
namespace stint::detail {

/// Scores the positions of a small job's ranks, and less is better: traffic first, then the hosts
/// in use, the spread of the spares, and rails. Nothing if the ranks break a constraint.
inline std::optional<std::vector<hop_counts>> score_of(
    const std::vector<int>& ranks, const slot_tree& tree, const hop_table& table,
    const std::vector<ring_set>& axes, int confined, const hop_table::by_host& quotas) {
  const auto host_of = [&](int rank) { return table.host_at(ranks[rank]); };
  hop_table::by_host on_host{};
  hop_table::by_host in_domain{};
  hop_counts hosts = 0;
  for (int rank = 0; rank < count_of(ranks); ++rank) {
    const int domain = table.at(host_of(rank)).domain;
    if (++in_domain[domain] > quotas[domain]) return std::nullopt;
    if (rank % confined != 0 && domain != table.at(host_of(rank - 1)).domain) return std::nullopt;
    if (on_host[host_of(rank)]++ == 0) ++hosts;
  }
  hop_table::by_host spares{};
  for (int host = 0; host < table.size(); ++host)
    spares[table.at(host).domain] += table.at(host).size - on_host[host];
  hop_counts unevenness = 0;
  for (const hop_counts each : spares) unevenness += each * each;

  std::vector<hop_counts> score(axes.size());
  score.insert(score.end(), {hosts, unevenness});
  for (int axis = 0; axis < count_of(axes); ++axis) {
    auto& off_rail = score.emplace_back();
    for (int rank = 0; rank < count_of(ranks); ++rank) {
      const int next = axes[axis].next(rank);
      score[axis] += table.hop(host_of(rank), host_of(next));
      if (table.level(host_of(rank), host_of(next)) > slot_tree::domain_level &&
          tree.slot_at(ranks[rank]).index != tree.slot_at(ranks[next]).index) {
        ++off_rail;
      }
    }
  }
  return score;
}

/// Swaps the ranks of two hosts, or of two slots, for as long as that improves their `score`.
void break_ties(std::vector<int>& ranks, const hop_table& table, int slots, const auto& score) {
  auto best = score(ranks);
  const auto try_swap = [&](int one, int other, int length) {
    auto trial = ranks;
    for (int& each : trial) {
      if (each >= one && each < one + length)
        each += other - one;
      else if (each >= other && each < other + length)
        each += one - other;
    }
    auto found = score(trial);
    if (!found || found >= best) return false;
    std::ranges::copy(trial, ranks.begin());
    best = std::move(found);
    return true;
  };
  for (bool has_gained = true; std::exchange(has_gained, false);) {
    for (int one = 0; one < table.size(); ++one) {
      for (int other = 0; other < one; ++other) {
        const int length = std::min(table.at(one).size, table.at(other).size);
        has_gained |= try_swap(table.at(one).first, table.at(other).first, length);
      }
    }
    if (has_gained) continue;
    for (const int& position : ranks) {
      for (int other = 0; other < slots; ++other) has_gained |= try_swap(position, other, 1);
    }
  }
}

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
  if (better == hosts) return;
  ranks.clear();
  for (hop_table::by_host used{}; const int each : better)
    ranks.push_back(table.at(each).first + used[each]++);
  break_ties(ranks, table, tree.size(), [&](const std::vector<int>& trial) {
    return score_of(trial, tree, table, axes, wanted.confined, quotas);
  });
}

}  // namespace stint::detail
