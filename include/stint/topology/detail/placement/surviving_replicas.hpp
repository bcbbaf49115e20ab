#pragma once

#include <algorithm>
#include <numeric>
#include <string>
#include <utility>
#include <vector>

#include <stint/core/error.hpp>
#include <stint/topology/detail/placement/located_hosts.hpp>
#include <stint/topology/detail/placement/slot_tree.hpp>
#include <stint/topology/detail/placement/sorting.hpp>

// The replicas of a job before and after a change of membership, and which of them go on.
namespace stint::detail {

/// Maps the ranks of the previous world and of the next to replicas. A replica is the ranks that
/// share a coordinate on the elastic axis. Replicas that share a confined run count as one.
class replica_layout {
 public:
  struct coordinate {
    int replica;
    int place;  ///< Negative if the next world has no such place.
  };

  replica_layout(const topology::request& wanted, int size)
      : size_{size}, previous_size_{wanted.previous_size} {
    const int fixed = fixed_size(wanted.axes);
    if (previous_size_ < 0 || previous_size_ % fixed != 0) {
      throw config_error{"the previous " + std::to_string(previous_size_) +
                         " ranks do not fill a mesh whose fixed axes take " +
                         std::to_string(fixed) + "; place another mesh afresh"};
    }
    int inner = 1;
    for (const auto& each : wanted.axes) inner = each.size == axis::elastic ? 1 : inner * each.size;
    stages_ = fixed / inner;
    width_ = std::lcm(inner, wanted.confined);
    // Where runs lie across the ends of stages, no replica can change its number alone.
    is_rigid_ = size / stages_ % width_ != 0;
    if (is_rigid_) width_ = size / stages_;
  }

  int replicas() const { return size_ / stages_ / width_; }
  int previous_replicas() const {
    return is_rigid_ ? 1 : (previous_size_ / stages_ + width_ - 1) / width_;
  }
  int replica_size() const { return stages_ * width_; }

  int rank_of(coordinate where) const {
    return (where.place / width_ * replicas() + where.replica) * width_ + where.place % width_;
  }

  coordinate previous_coordinate(int rank) const {
    if (rank < 0 || rank >= previous_size_) {
      throw config_error{"a slot had rank " + std::to_string(rank) + ", but the previous size is " +
                         std::to_string(previous_size_) + "; ranks count from 0"};
    }
    const int stage = rank / (previous_size_ / stages_);
    const int along = rank % (previous_size_ / stages_);
    if (is_rigid_ && along >= width_) return {0, -1};
    return {along / width_, stage * width_ + along % width_};
  }

  /// The ranks that have moved, given the previous rank of each, or -1. A replica continues the
  /// previous replica from which it has the most ranks in their places.
  std::vector<int> moved(const std::vector<int>& previous_ranks) const {
    std::vector<int> origins(size_, -1);
    std::vector<int> votes(previous_replicas());
    struct overlap {
      int ranks, source, replica;
    };
    std::vector<overlap> overlaps;
    for (int replica = 0; replica < replicas(); ++replica) {
      std::vector<int> sources;
      for (int place = 0; place < replica_size(); ++place) {
        const int rank = rank_of({replica, place});
        if (previous_ranks[rank] < 0) continue;
        const auto before = previous_coordinate(previous_ranks[rank]);
        if (before.place != place) continue;
        origins[rank] = before.replica;
        if (votes[before.replica]++ == 0) sources.push_back(before.replica);
      }
      for (const int each : sources)
        overlaps.push_back({std::exchange(votes[each], 0), each, replica});
    }
    sort_stably(overlaps,
                [](const overlap& one, const overlap& other) { return one.ranks > other.ranks; });

    std::vector<int> sources(replicas(), -2);
    for (const auto& [kept, source, replica] : overlaps) {
      if (sources[replica] < 0 && votes[source]++ == 0) sources[replica] = source;
    }
    std::vector<int> ranks;
    for (int rank = 0; rank < size_; ++rank) {
      if (origins[rank] != sources[rank / width_ % replicas()]) ranks.push_back(rank);
    }
    return ranks;
  }

 private:
  int size_;
  int previous_size_;
  int stages_;  ///< The product of the axes outside the elastic one.
  int width_;   ///< The consecutive ranks that a replica has in each stage.
  bool is_rigid_;
};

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
