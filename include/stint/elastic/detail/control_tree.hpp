#pragma once

#include <algorithm>
#include <vector>

namespace stint::detail {

/// A heap of the ranks, in which the coordinator and rank 0 have changed places. So a change of
/// membership leaves most links as they are.
struct control_tree {
  int size = 1;
  int coordinator = 0;
  int fan_out = 64;

  /// Zero for the coordinator, then rising level by level. It is its own inverse.
  int index_of(int rank) const {
    if (rank == coordinator) return 0;
    return rank == 0 ? coordinator : rank;
  }

  bool is_leaf(int rank) const { return index_of(rank) * fan_out + 1 >= size; }

  /// Of any rank but the coordinator.
  int parent_of(int rank) const { return index_of((index_of(rank) - 1) / fan_out); }

  std::vector<int> children_of(int rank) const {
    std::vector<int> ranks;
    const int first = index_of(rank) * fan_out + 1;
    for (int i = first; i < std::min(size, first + fan_out); ++i) ranks.push_back(index_of(i));
    return ranks;
  }

  /// The child of `rank` that `descendant` is, or lies below.
  int branch_to(int descendant, int rank) const {
    while (parent_of(descendant) != rank) descendant = parent_of(descendant);
    return descendant;
  }
};

}  // namespace stint::detail
