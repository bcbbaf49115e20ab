#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <utility>
#include <vector>

#include <stint/topology/traffic.hpp>

// Searches that try every assignment of slots to ranks. They know the traffic model and the rule
// of confinement, and nothing of how the library places.
namespace exhaustive {

using namespace stint::topology;

/// An assignment in the making, rank by rank.
class assignment {
 public:
  assignment(const std::vector<slot>& slots, const request& wanted)
      : model{slots, wanted, wanted.ranks}, slots_{slots}, confined_{wanted.confined} {
    for (int one = 0; one < std::ssize(slots); ++one) {
      auto& row = levels.emplace_back();
      for (int other = 0; other < std::ssize(slots); ++other)
        row.push_back(model.level_between(one, other));
    }
  }

  /// The free slots that the next rank may have. Of those that nothing tells apart, only the first.
  std::vector<int> choices() const {
    std::vector<int> found;
    const auto run_start = ranks.size() / confined_ * confined_;
    for (int each = 0; each < std::ssize(slots_); ++each) {
      const auto is_twin = [&](int other) {
        return levels[each][other] == traffic_model::host_level &&
               slots_[each].previous_rank == slots_[other].previous_rank;
      };
      if (std::ranges::count(ranks, each) > 0 || std::ranges::any_of(found, is_twin)) continue;
      if (run_start < ranks.size() && levels[each][ranks[run_start]] > traffic_model::domain_level)
        continue;
      found.push_back(each);
    }
    return found;
  }

  /// Whether `placed` keeps the rules.
  bool allows(const std::vector<int>& placed) const {
    for (std::size_t rank = 0; rank < placed.size(); ++rank) {
      const int level = levels[placed[rank]][placed[rank / confined_ * confined_]];
      if (level > traffic_model::domain_level || std::ranges::count(placed, placed[rank]) > 1)
        return false;
    }
    return true;
  }

  traffic_model model;
  std::vector<std::vector<int>> levels;
  std::vector<int> ranks;

 private:
  const std::vector<slot>& slots_;
  int confined_;
};

/// The least traffic: for the innermost axis first, and for each axis at the highest level first.
class least_traffic {
 public:
  least_traffic(const std::vector<slot>& slots, const request& wanted)
      : trial_{slots, wanted}, size_{wanted.ranks}, closed_by_(size_) {
    const auto& axes = trial_.model.axes();
    for (int each = 0; each < std::ssize(axes); ++each) priority_.push_back(each);
    std::ranges::sort(priority_, {}, [&](int each) {
      return std::pair{axes[each].size * axes[each].stride, axes[each].stride};
    });
    for (int turn = 0; const int each : priority_) {
      for (int rank = 0; rank < size_; ++rank) {
        const int next = axes[each].next(rank);
        closed_by_[std::max(rank, next)].push_back({turn, std::min(rank, next)});
      }
      ++turn;
    }
    hops_.resize(axes.size());
    extend();
  }

  bool is_reached_by(const std::vector<int>& placed) const {
    const auto best = trial_.model.predict(best_ranks_);
    const auto got = trial_.model.predict(placed);
    return std::ssize(placed) == size_ && trial_.allows(placed) &&
           std::ranges::equal(best, got, {}, &axis_traffic::by_level, &axis_traffic::by_level);
  }

 private:
  struct hop {
    int turn;
    int other_rank;
  };

  void extend() {
    auto& ranks = trial_.ranks;
    if (!best_ranks_.empty() && hops_ >= best_hops_) return;  // Hops are only ever added.
    if (std::ssize(ranks) == size_) {
      best_hops_ = hops_;
      best_ranks_ = ranks;
      return;
    }
    for (const int each : trial_.choices()) {
      const auto& closed = closed_by_[ranks.size()];
      ranks.push_back(each);
      const auto tally = [&](std::int64_t sign) {
        for (const auto& [turn, other] : closed) {
          hops_[turn] += sign * (std::int64_t{1} << (8 * trial_.levels[each][ranks[other]]) >> 8);
        }
      };
      tally(1);
      extend();
      tally(-1);
      ranks.pop_back();
    }
  }

  assignment trial_;
  int size_;
  std::vector<int> priority_;
  std::vector<std::vector<hop>> closed_by_;  ///< By the higher of their two ranks.
  std::vector<std::int64_t> hops_;  ///< By turn, with a byte for each level above the host.
  std::vector<std::int64_t> best_hops_;
  std::vector<int> best_ranks_;
};

/// The fewest moves. Each replica may carry on any one previous replica, and a rank stays if its
/// slot was in that one, with the same coordinates on the fixed axes.
class fewest_moves {
 public:
  fewest_moves(const std::vector<slot>& slots, const request& wanted)
      : slots_{slots},
        trial_{slots, wanted},
        size_{wanted.ranks},
        previous_size_{wanted.previous_size},
        fixed_{stint::detail::fixed_size(wanted.axes)} {
    for (const auto& each : wanted.axes)
      inner_ = each.size == stint::axis::elastic ? 1 : inner_ * each.size;
    for (const auto& each : slots) survivors_ += each.previous_rank ? 1 : 0;
  }

  bool is_reached_by(const std::vector<int>& placed) {
    return std::ssize(placed) == size_ && trial_.allows(placed) && least(placed) == least({});
  }

 private:
  /// Over all assignments, unless one is `given`.
  int least(const std::vector<int>& given) {
    given_ = given;
    for (int allowed = 0;; ++allowed) {
      if (can_finish(allowed)) return allowed;
    }
  }

  std::pair<int, int> replica_and_place(int rank, int size) const {
    const int replicas = size / fixed_;
    return {rank / inner_ % replicas, rank / inner_ / replicas * inner_ + rank % inner_};
  }

  /// With at most so many more moves.
  bool can_finish(int moves) {
    const auto rank = static_cast<int>(trial_.ranks.size());
    int survivors = survivors_;
    for (const int each : trial_.ranks) survivors -= slots_[each].previous_rank ? 1 : 0;
    if (moves < std::max(0, size_ - rank - survivors)) return false;  // Only a survivor can stay.
    if (rank == size_) return true;

    const auto [replica, place] = replica_and_place(rank, size_);
    if (replica == std::ssize(sources_)) return can_finish_with_some_source(moves);
    const std::pair own{sources_[replica], place};
    return std::ranges::any_of(
        given_.empty() ? trial_.choices() : std::vector{given_[rank]}, [&](int each) {
          const auto& before = slots_[each].previous_rank;
          trial_.ranks.push_back(each);
          const bool can = can_finish(
              before && replica_and_place(*before, previous_size_) == own ? moves : moves - 1);
          trial_.ranks.pop_back();
          return can;
        });
  }

  bool can_finish_with_some_source(int moves) {
    bool can = false;
    for (int source = previous_size_ / fixed_ - 1; source >= -1 && !can; --source) {
      if (source >= 0 && std::ranges::count(sources_, source) > 0) continue;
      sources_.push_back(source);
      can = can_finish(moves);
      sources_.pop_back();
    }
    return can;
  }

  const std::vector<slot>& slots_;
  assignment trial_;
  int size_;
  int previous_size_;
  int fixed_;
  int inner_ = 1;
  int survivors_ = 0;
  std::vector<int> given_;
  std::vector<int> sources_;  ///< By replica: the previous one, or -1.
};

}  // namespace exhaustive
