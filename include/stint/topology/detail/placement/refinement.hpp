#pragma once

#include <algorithm>
#include <utility>
#include <vector>

#include <stint/topology/detail/placement/hop_table.hpp>
#include <stint/topology/detail/placement/traffic_search.hpp>

// Improves a small job's placement: the search chooses each rank's host, and swaps its slot.
namespace stint::detail {

/// Gives slots to ranks that have hosts. It then swaps the ranks of two slots, or of two hosts,
/// while that costs no traffic and leaves more hosts whole, spreads the spares or keeps more rails.
class tie_breaking {
 public:
  tie_breaking(const slot_tree& tree, const hop_table& table, const std::vector<ring_set>& axes,
               int confined, const hop_table::by_host& quotas)
      : tree_{tree}, table_{table}, axes_{axes}, quotas_{quotas}, confined_{confined} {}

  /// Takes each rank's host, and returns its position.
  std::vector<int> assign(const std::vector<int>& hosts) {
    hop_table::by_host used{};
    for (const int each : hosts) ranks_.push_back(table_.at(each).first + used[each]++);
    rate(ranks_, score_);
    while (swap_hosts() || swap_slots()) {
    }
    return ranks_;
  }

 private:
  bool swap_hosts() {
    bool has_gained = false;
    for (int one = 0; one < table_.size(); ++one) {
      for (int other = 0; other < one; ++other) {
        const auto& from = table_.at(one);
        const auto& to = table_.at(other);
        has_gained |= try_swap(from.first, to.first, std::min(from.size, to.size));
      }
    }
    return has_gained;
  }

  bool swap_slots() {
    bool has_gained = false;
    for (int rank = 0; rank < count_of(ranks_); ++rank) {
      for (int other = 0; other < tree_.size(); ++other)
        has_gained |= try_swap(ranks_[rank], other, 1);
    }
    return has_gained;
  }

  /// Swaps the ranks in two ranges of positions, if that improves the score.
  bool try_swap(int one, int other, int length) {
    trial_ = ranks_;
    for (int& each : trial_) {
      if (each >= one && each < one + length)
        each += other - one;
      else if (each >= other && each < other + length)
        each += one - other;
    }
    if (!rate(trial_, trial_score_) || trial_score_ >= score_) return false;
    std::swap(ranks_, trial_);
    std::swap(score_, trial_score_);
    return true;
  }

  /// Computes a score, of which less is better. Returns false if the ranks break a constraint.
  bool rate(const std::vector<int>& ranks, std::vector<hop_counts>& score) const {
    const auto host_of = [&](int rank) { return table_.host_at(ranks[rank]); };
    hop_table::by_host on_host{};
    hop_table::by_host in_domain{};
    hop_counts hosts = 0;
    for (int rank = 0; rank < count_of(ranks); ++rank) {
      const int domain = table_.at(host_of(rank)).domain;
      if (++in_domain[domain] > quotas_[domain]) return false;
      if (rank % confined_ != 0 && domain != table_.at(host_of(rank - 1)).domain) return false;
      if (on_host[host_of(rank)]++ == 0) ++hosts;
    }
    hop_table::by_host spares{};
    for (int host = 0; host < table_.size(); ++host)
      spares[table_.at(host).domain] += table_.at(host).size - on_host[host];
    hop_counts unevenness = 0;
    for (const hop_counts each : spares) unevenness += each * each;

    score.assign(axes_.size(), 0);
    score.insert(score.end(), {hosts, unevenness});
    for (int axis = 0; axis < count_of(axes_); ++axis) {
      hop_counts off_rail = 0;
      for (int rank = 0; rank < count_of(ranks); ++rank) {
        const int next = axes_[axis].next(rank);
        score[axis] += table_.hop(host_of(rank), host_of(next));
        if (table_.level(host_of(rank), host_of(next)) > slot_tree::domain_level &&
            tree_.slot_at(ranks[rank]).index != tree_.slot_at(ranks[next]).index) {
          ++off_rail;
        }
      }
      score.push_back(off_rail);
    }
    return true;
  }

  const slot_tree& tree_;
  const hop_table& table_;
  const std::vector<ring_set>& axes_;
  hop_table::by_host quotas_;
  std::vector<int> ranks_;
  std::vector<int> trial_;
  std::vector<hop_counts> score_;
  std::vector<hop_counts> trial_score_;
  int confined_;
};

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
