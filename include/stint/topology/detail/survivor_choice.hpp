#pragma once

#include <vector>

#include <stint/topology/detail/replica_layout.hpp>
#include <stint/topology/detail/slot_tree.hpp>

namespace stint::detail {

/// Decides who stays: which previous replicas go on, and which of their confined runs a domain
/// keeps when it cannot fill them all.
class survivor_choice {
 public:
  /// The survivors of one confined run in one domain.
  struct remnant {
    int replica;
    int run;  ///< Within the replica.
    int domain;
    int survivors = 0;
  };

  survivor_choice(const slot_tree& tree, const replica_layout& layout,
                  const std::vector<remnant>& remnants, int confined)
      : tree_{tree},
        remnants_{remnants},
        order_{sorted_indices(remnants.size(),
                              [&](int one, int other) {
                                return remnants[one].survivors > remnants[other].survivors;
                              })},
        is_kept_(layout.previous_replicas(), 1),
        runs_per_replica_{layout.replica_size() / confined},
        confined_{confined} {
    std::vector<int> stayers(is_kept_.size());
    for (const int each : granted()) stayers[remnants[each].replica] += remnants[each].survivors;
    ranking_ = sorted_indices(stayers.size(),
                              [&](int one, int other) { return stayers[one] > stayers[other]; });
    for (int turn = 0; const int each : ranking_) {
      is_kept_[each] = turn++ < layout.replicas() && stayers[each] > 0 ? 1 : 0;
    }
  }

  /// The previous replicas, those with the most ranks that can stay first.
  const std::vector<int>& ranking() const { return ranking_; }
  bool is_kept(int replica) const { return is_kept_[replica] != 0; }

  /// The remnants that stay: the largest of the kept replicas that their domains can complete.
  std::vector<int> granted() const {
    std::vector<int> result;
    std::vector<int> runs(tree_.node_count());
    std::vector<int> is_settled(is_kept_.size() * runs_per_replica_);
    for (const int number : order_) {
      const auto& each = remnants_[number];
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
  const slot_tree& tree_;
  const std::vector<remnant>& remnants_;
  std::vector<int> order_;  ///< Of the remnants, the largest first.
  std::vector<int> is_kept_;
  std::vector<int> ranking_;
  int runs_per_replica_;
  int confined_;
};

}  // namespace stint::detail
