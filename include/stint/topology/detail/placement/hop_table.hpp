#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <utility>
#include <vector>

#include <stint/topology/detail/placement/mesh_fit.hpp>
#include <stint/topology/detail/placement/slot_tree.hpp>

namespace stint::detail {

/// The cost of a small placement: a byte for each level above the host, which counts the hops at
/// that level or higher. Comparing two as integers follows the objective in
/// docs/topology/placement.md.
using hop_counts = std::uint64_t;

/// The axes that have traffic, in the order of the objective.
inline std::vector<ring_set> rings_by_priority(const topology::request& wanted, int size) {
  std::vector<ring_set> all;
  for (const auto& axes : meshes_of(wanted)) {
    for (const auto& each : rings_of(axes, size)) {
      const auto is_same = [&](auto& old) {
        return old.size == each.size && old.stride == each.stride;
      };
      if (each.size > 1 && std::ranges::none_of(all, is_same)) all.push_back(each);
    }
  }
  sort_stably(all, [](const ring_set& one, const ring_set& other) {
    return std::pair{one.span(), one.stride} < std::pair{other.span(), other.stride};
  });
  return all;
}

/// The hosts of a small cluster, numbered in the order of the tree, and the hops between them.
class hop_table {
 public:
  static constexpr int most_hosts = 16;
  static constexpr int most_levels = sizeof(hop_counts);
  using by_host = std::array<int, most_hosts>;

  struct host {
    int first;  ///< The position of its first slot.
    int size;
    int domain;  ///< The number of its first host.
  };

  static bool can_hold(const slot_tree& tree) {
    int hosts = 0;
    for (int at = 0; at < tree.size(); at = tree.at(tree.host_at(at)).last) ++hosts;
    return hosts <= most_hosts && tree.at(slot_tree::root).level <= most_levels;
  }

  /// One hop at `level`, counted there alone.
  static hop_counts unit(int level) { return hop_counts{1} << (8 * (level - 1)); }

  explicit hop_table(const slot_tree& tree) {
    for (int at = 0; at < tree.size(); at += hosts_.back().size) {
      const bool opens_domain = tree.at(tree.domain_at(at)).first == at;
      const int number = count_of(hosts_);
      hosts_.push_back(
          {at, tree.at(tree.host_at(at)).size(), opens_domain ? number : hosts_.back().domain});
      numbers_.insert(numbers_.end(), hosts_.back().size, number);
    }
    for (int one = 0; one < size(); ++one) {
      for (int other = 0; other < one; ++other) {
        const int from = tree.host_at(at(one).first);
        const int to = tree.host_at(at(other).first);
        const int level = levels_[one][other] = levels_[other][one] = tree.level_between(from, to);
        follows_tree_ &= level == tree.at(tree.common_ancestor(from, to)).level;
        if (occurs(level)) continue;
        for (int above = level; above <= most_levels; ++above) hops_[above] += unit(level);
      }
    }
  }

  int size() const { return count_of(hosts_); }
  const host& at(int number) const { return hosts_[number]; }
  int host_at(int position) const { return numbers_[position]; }

  int level(int one, int other) const { return levels_[one][other]; }
  /// Levels that no two hosts have are not counted.
  bool occurs(int level) const { return hops_[level] != hops_[level - 1]; }
  hop_counts hop(int one, int other) const { return hops_[level(one, other)]; }
  /// False if the hosts of a domain hang from different switches, and that changes a hop.
  bool follows_tree() const { return follows_tree_; }

 private:
  std::vector<host> hosts_;
  std::vector<int> numbers_;  ///< By position.
  std::array<by_host, most_hosts> levels_{};
  std::array<hop_counts, most_levels + 1> hops_{};  ///< By level.
  bool follows_tree_ = true;
};

}  // namespace stint::detail
