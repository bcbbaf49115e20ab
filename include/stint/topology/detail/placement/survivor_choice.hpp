#pragma once

#include <algorithm>
#include <vector>

#include <stint/topology/detail/placement/replica_layout.hpp>
#include <stint/topology/detail/placement/slot_tree.hpp>

namespace stint::detail {

/// Decides which survivors keep their ranks: which previous replicas go on, and which of their
/// confined runs a domain keeps when it cannot fill them all.
class survivor_choice {
 public:
  /// The survivors of one confined run in one domain.
  struct surviving_run {
    int replica;
    int run;  ///< Within the replica.
    int domain;
    int survivors = 0;
  };

  survivor_choice(const slot_tree& tree, const replica_layout& layout,
                  const std::vector<surviving_run>& surviving_runs, int confined)
      : tree_{tree},
        surviving_runs_{surviving_runs},
        is_kept_(layout.previous_replicas(), 1),
        runs_per_replica_{layout.replica_size() / confined},
        confined_{confined} {
    order_ = sorted_indices(surviving_runs.size(), [&](int one, int other) {
      return surviving_runs[one].survivors > surviving_runs[other].survivors;
    });
    std::vector<int> staying(is_kept_.size());
    for (const int each : granted())
      staying[surviving_runs[each].replica] += surviving_runs[each].survivors;
    ranking_ = sorted_indices(staying.size(),
                              [&](int one, int other) { return staying[one] > staying[other]; });
    for (int turn = 0; const int each : ranking_) {
      is_kept_[each] = turn++ < layout.replicas() && staying[each] > 0 ? 1 : 0;
    }
    if (runs_per_replica_ > 1 && layout.replicas() < count_of(is_kept_))
      reconsider(layout.replicas());
  }

  /// The previous replicas, those with the most ranks that can stay first.
  const std::vector<int>& ranking() const { return ranking_; }
  bool is_kept(int replica) const { return is_kept_[replica] != 0; }

  /// The surviving runs that stay: the largest of the kept replicas that their domains can fill.
  std::vector<int> granted() const {
    std::vector<int> result;
    std::vector<int> runs(tree_.node_count());
    std::vector<int> is_settled(is_kept_.size() * runs_per_replica_);
    for (const int number : order_) {
      const auto& each = surviving_runs_[number];
      int& settled = is_settled[each.replica * runs_per_replica_ + each.run];
      if (!is_kept(each.replica) || settled != 0) continue;
      if (runs[each.domain] == tree_.at(each.domain).size() / confined_) continue;
      ++runs[each.domain];
      settled = 1;
      result.push_back(number);
    }
    return result;
  }

 private:
  /// The search is bounded in slots times trials, not in time, so every machine finds the same.
  static constexpr int budget = 500'000;

  struct search {
    std::vector<int> best;  ///< As `is_kept_`.
    int staying;
    int ceiling;  ///< The ranks that would stay if no domain were short of room.
    int trials_left;
  };

  int count_staying() const {
    int count = 0;
    for (const int each : granted()) count += surviving_runs_[each].survivors;
    return count;
  }

  /// Replicas compete for domains, so the best `count` together may not be the best `count` alone.
  void reconsider(int count) {
    std::vector<int> survivors(is_kept_.size());
    for (const auto& each : surviving_runs_) survivors[each.replica] += each.survivors;
    sort_stably(survivors);
    search state{is_kept_, count_staying(), 0, budget / tree_.size()};
    for (int each = 1; each <= count; ++each) state.ceiling += survivors.end()[-each];

    std::ranges::fill(is_kept_, 1);
    const int surplus = count_of(is_kept_) - count;
    if (surplus < state.trials_left) drop(surplus, count_of(ranking_), state);
    is_kept_ = state.best;
  }

  /// Tries each way to drop `count` of the first `among` in the ranking. No drop lets more stay.
  void drop(int count, int among, search& state) {
    if (state.staying == state.ceiling || state.trials_left == 0) return;
    --state.trials_left;
    const int staying = count_staying();
    if (staying <= state.staying) return;
    if (count == 0) {
      state.best = is_kept_;
      state.staying = staying;
      return;
    }
    for (int turn = among - 1; turn >= count - 1; --turn) {
      is_kept_[ranking_[turn]] = 0;
      drop(count - 1, turn, state);
      is_kept_[ranking_[turn]] = 1;
    }
  }

  const slot_tree& tree_;
  const std::vector<surviving_run>& surviving_runs_;
  std::vector<int> order_;  ///< Of the surviving runs, the largest first.
  std::vector<int> is_kept_;
  std::vector<int> ranking_;
  int runs_per_replica_;
  int confined_;
};

}  // namespace stint::detail
