#pragma once

#include <numeric>
#include <string>
#include <utility>
#include <vector>

#include <stint/core/error.hpp>
#include <stint/topology/detail/placement/located_hosts.hpp>
#include <stint/topology/detail/placement/sorting.hpp>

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

}  // namespace stint::detail
