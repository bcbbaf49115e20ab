#pragma once

#include <cstddef>
#include <map>
#include <vector>

#include <stint/elastic/detail/membership/member_list.hpp>

namespace stint::detail {

/// A heap of a generation's members, with the coordinator at node 0. Nodes have nothing to do with
/// ranks, so that the topology can choose those while links that exist stay in use.
struct control_tree {
  int size = 1;
  int fan_out = 64;

  bool is_leaf(int node) const { return node * fan_out + 1 >= size; }

  /// Of any node but the root.
  int parent_of(int node) const { return (node - 1) / fan_out; }

  /// The child of `node` that `descendant` is, or lies below.
  int branch_to(int descendant, int node) const {
    while (parent_of(descendant) != node) descendant = parent_of(descendant);
    return descendant;
  }
};

using node_map = std::map<process_id, int>;

inline node_map nodes_of(const member_list& sealed) {
  node_map nodes;
  for (const auto& each : sealed.members) nodes[each.who.id()] = each.node;
  return nodes;
}

/// Gives each member but the coordinator the node that it has links for, if that is free.
inline void plant_tree(member_list& next, const node_map& linked) {
  std::vector<bool> taken(next.members.size());
  std::vector<member_entry*> homeless;
  taken[0] = true;
  for (auto& each : next.members) {
    each.node = 0;
    if (&each == &next.at(next.coordinator)) continue;
    const auto wish = linked.find(each.who.id());
    if (wish == linked.end() || wish->second >= next.size() || taken[std::size_t(wish->second)]) {
      homeless.push_back(&each);
    } else {
      taken[std::size_t(each.node = wish->second)] = true;
    }
  }
  for (int node = 0; auto* each : homeless) {
    while (taken[std::size_t(++node)]) continue;
    each->node = node;
  }
}

}  // namespace stint::detail
