#pragma once

#include <algorithm>
#include <limits>
#include <utility>
#include <vector>

#include <stint/topology/detail/placement/slot_tree.hpp>

namespace stint::detail {

/// Chooses among items at the nodes of a tree so that a ring through the chosen makes the fewest
/// hops at the top level, then at the next, and so on down.
///
/// Taking the largest subtrees first gets only the top level right, since a smaller one may have
/// fuller branches. So this is a knapsack over the tree: each node offers its parent the least
/// cost of every number of items.
class compact_choice {
 public:
  /// Chooses `count` items, and returns their indices in order. `homes` has the node of each item.
  /// The ring passes the nodes in `visited` anyway.
  static std::vector<int> of(const slot_tree& tree, const std::vector<int>& homes, int count,
                             const std::vector<int>& visited = {}) {
    std::vector<int> chosen;
    if (count == count_of(homes)) {
      for (int item = 0; item < count; ++item) chosen.push_back(item);
      return chosen;
    }
    compact_choice choice{tree, homes, count, visited};
    for (std::vector<int> pending{choice.offers_of(slot_tree::root).offers.back().trace};
         !pending.empty();) {
      const auto [one, other] = choice.traces_[pending.back()];
      pending.pop_back();
      if (one == single_item)
        chosen.push_back(other);
      else if (one == whole_host)
        chosen.insert(chosen.end(), choice.items_[other].begin(), choice.items_[other].end());
      else if (one != nothing)
        pending.insert(pending.end(), {one, other});
    }
    sort_stably(chosen);
    // Only items that cost nothing can be too many.
    for (auto at = chosen.end(); count_of(chosen) > count;) {
      if (choice.hop_costs_[tree.at(homes[*--at]).level] == 0) at = chosen.erase(at);
    }
    return chosen;
  }

 private:
  /// A trace tells which items an offer takes: two earlier traces, or a mark and its operand.
  static constexpr int nothing = -1;
  static constexpr int single_item = -2;
  static constexpr int whole_host = -3;

  struct offer {
    int items = 0;
    int entered = 0;  ///< The children that it adds to the ring.
    double cost = 0;
    int trace = 0;
  };

  struct branch {
    std::vector<offer> offers;  ///< Rising in items and in cost.
    int items = 0;
    bool is_visited = false;
    int dominated_by = 0;  ///< So many siblings are at least as good for every number of items.
  };

  compact_choice(const slot_tree& tree, const std::vector<int>& homes, int count,
                 const std::vector<int>& visited)
      : tree_{tree},
        hop_costs_{counted_costs(tree)},
        items_(tree.node_count()),
        is_visited_(tree.node_count()),
        wanted_{count},
        surplus_{count_of(homes) - count} {
    for (int item = 0; const int home : homes) items_[home].push_back(item++);
    for (int node : visited) {
      for (; node >= 0 && is_visited_[node] == 0; node = tree.at(node).parent)
        is_visited_[node] = 1;
    }
  }

  /// The work grows with the square of the nodes that count. So where there are very many hosts,
  /// or domains, those below one parent are simply taken largest first.
  static std::vector<double> counted_costs(const slot_tree& tree) {
    constexpr int very_many = 4096;
    auto costs = tree.hop_costs();
    std::vector<int> nodes(costs.size());
    for (int each = 0; each < tree.node_count(); ++each) ++nodes[tree.at(each).level];
    for (const int level : {slot_tree::host_level, slot_tree::domain_level}) {
      if (nodes[level] > very_many) costs[level + 1] = 0;
    }
    return costs;
  }

  int trace(int one, int other) {
    traces_.emplace_back(one, other);
    return count_of(traces_) - 1;
  }

  branch offers_of(int node) {
    const int level = tree_.at(node).level;
    branch all{{offer{}}, 0, is_visited_[node] != 0};
    if (level == slot_tree::host_level) {
      all.items = count_of(items_[node]);
      all.offers = {{std::min(all.items, wanted_), 0, 0, trace(whole_host, node)}};
      return all;
    }
    for (const auto& each : branches_of(node)) {
      all.items += each.items;
      add(all, each);
    }
    // Offers that leave more than the surplus unused cannot be completed.
    const int least = std::max(1, all.items - surplus_);
    std::erase_if(all.offers, [&](const offer& each) { return each.items < least; });
    // Through k children a ring makes k - 1 hops here.
    for (auto& each : all.offers) each.cost -= all.is_visited ? 0 : hop_costs_[level];
    return all;
  }

  /// With the hop to each included: the visited first, then the largest.
  std::vector<branch> branches_of(int node) {
    std::vector<branch> found;
    for (const int child : tree_.at(node).children) {
      if (auto each = offers_of(child); each.items > 0) found.push_back(std::move(each));
    }
    for (const int item : items_[node]) found.push_back({{{1, 0, 0, trace(single_item, item)}}, 1});
    sort_stably(found, [](const branch& one, const branch& other) {
      return one.is_visited != other.is_visited ? one.is_visited : one.items > other.items;
    });

    constexpr int look_back = 16;
    for (int at = 0; at < count_of(found); ++at) {
      auto& each = found[at];
      if (each.is_visited) continue;
      for (auto& price : each.offers) price.cost += hop_costs_[tree_.at(node).level];
      for (int rival = at - 1; rival >= std::max(0, at - look_back); --rival) {
        if (found[rival].is_visited || found[rival].dominated_by < each.dominated_by) continue;
        if (dominates(found[rival], each)) each.dominated_by = found[rival].dominated_by + 1;
      }
    }
    return found;
  }

  static bool dominates(const branch& one, const branch& other) {
    auto match = one.offers.begin();
    for (const auto& each : other.offers) {
      while (match != one.offers.end() && match->items < each.items) ++match;
      if (match == one.offers.end() || match->cost > each.cost) return false;
    }
    return true;
  }

  /// A branch is worth entering only after those that dominate it, which prunes equal siblings.
  void add(branch& all, const branch& next) {
    auto& offers = all.offers;
    const int least = all.items - surplus_;
    int start = count_of(offers);
    while (start > 0 && offers[start - 1].entered >= next.dominated_by &&
           offers[start - 1].items + next.items >= least) {
      --start;
    }
    if (start == count_of(offers)) return;

    struct pairing {
      double cost = std::numeric_limits<double>::max();
      int old = -1;
      int added = -1;
    };
    const int base = offers[start].items;
    const int most = std::min(wanted_, offers.back().items + next.offers.back().items);
    std::vector<pairing> best(most - base + 1);
    for (int old = start; old < count_of(offers); ++old) {
      best[offers[old].items - base] = {offers[old].cost, old};
    }
    // From the fullest down, so that among equals the earlier branches are the full ones.
    for (int old = count_of(offers) - 1; old >= start; --old) {
      const offer before = offers[old];
      for (int added = 0; const auto& each : next.offers) {
        const int items = std::min(most, before.items + each.items);
        auto& known = best[items - base];
        if (before.cost + each.cost < known.cost) known = {before.cost + each.cost, old, added};
        if (items == most) break;
        ++added;
      }
    }

    std::vector<offer> falling;
    for (int items = most; items >= std::max(base, least); --items) {
      const auto [cost, old, added] = best[items - base];
      if (old < 0 || (!falling.empty() && cost >= falling.back().cost)) continue;
      falling.push_back(offers[old]);
      if (added < 0) continue;
      falling.back() = {items, offers[old].entered + (next.is_visited ? 0 : 1), cost,
                        trace(offers[old].trace, next.offers[added].trace)};
    }
    offers.resize(start);
    offers.insert(offers.end(), falling.rbegin(), falling.rend());
  }

  const slot_tree& tree_;
  std::vector<double> hop_costs_;
  std::vector<std::vector<int>> items_;  ///< By node.
  std::vector<int> is_visited_;
  std::vector<std::pair<int, int>> traces_{{nothing, 0}};
  int wanted_;
  int surplus_;
};

}  // namespace stint::detail
