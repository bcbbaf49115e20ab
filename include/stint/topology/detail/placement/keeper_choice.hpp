#pragma once

#include <algorithm>
#include <utility>
#include <vector>

#include <stint/topology/detail/placement/slot_tree.hpp>

namespace stint::detail {

/// Chooses the keeper of each slot's snapshot replica: a slot that a fault of its domain, or of its
/// host, would spare. Pairs stay below the lowest switch at which each slot keeps exactly one.
class keeper_choice {
 public:
  /// Returns the index of each slot's keeper.
  static std::vector<int> of(const slot_tree& tree) {
    const int last = tree.size() - 1;
    if (last < 0 || tree.host_at(0) == tree.host_at(last)) return {};
    const bool has_one_domain = tree.domain_at(0) == tree.domain_at(last);
    keeper_choice choice{tree, has_one_domain ? slot_tree::host_level : slot_tree::domain_level};
    choice.pair_below(slot_tree::root);
    return std::move(choice.keepers_);
  }

 private:
  keeper_choice(const slot_tree& tree, int level)
      : tree_{tree}, largest_(tree.node_count()), keepers_(tree.size()) {
    // Children have higher numbers than their parents.
    for (int node = tree.node_count() - 1; node != slot_tree::root; --node) {
      const auto& here = tree.at(node);
      if (here.level <= level) largest_[node] = node;
      int& above = largest_[here.parent];
      if (above == slot_tree::root || size_of(above) <= size_of(largest_[node]))
        above = largest_[node];
    }
  }

  int size_of(int node) const { return tree_.at(node).size(); }
  bool can_pair_alone(int node) const { return 2 * size_of(largest_[node]) <= size_of(node); }

  /// The children that cannot pair alone go together, with as many others as they need.
  void pair_below(int node) {
    std::vector<int> together;
    int slots = 0;
    int largest = -1;
    const auto add = [&](int child) {
      together.push_back(child);
      slots += size_of(child);
      if (largest < 0 || size_of(largest_[child]) > size_of(largest)) largest = largest_[child];
    };
    for (const int child : tree_.at(node).children) {
      if (!can_pair_alone(child)) add(child);
    }
    for (const int child : tree_.at(node).children) {
      if (!can_pair_alone(child)) continue;
      if (largest >= 0 && 2 * size_of(largest) > slots)
        add(child);
      else
        pair_below(child);
    }
    if (together.empty()) return;

    std::vector<int> ring;
    for (const int child : together) {
      for (int each = tree_.at(child).first; each < tree_.at(child).last; ++each)
        ring.push_back(each);
    }
    sort_stably(ring);
    std::ranges::rotate(ring, std::ranges::find(ring, tree_.at(largest).first));
    pair_along(ring, size_of(largest));
  }

  /// A step as long as the largest domain, which comes first, leaves every domain.
  void pair_along(const std::vector<int>& ring, int step) {
    const int all = count_of(ring);
    for (int at = 0; at < all; ++at) {
      int keeper = (at + step) % all;
      if (2 * step > all) keeper = at < step ? step + at % (all - step) : at - step;
      keepers_[tree_.slot_number(ring[at])] = tree_.slot_number(ring[keeper]);
    }
  }

  const slot_tree& tree_;
  std::vector<int> largest_;  ///< By node: the largest domain, or host, below it.
  std::vector<int> keepers_;
};

}  // namespace stint::detail
