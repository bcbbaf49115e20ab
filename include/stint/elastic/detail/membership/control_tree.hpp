#pragma once

#include <cstddef>
#include <map>
#include <vector>

#include <stint/elastic/detail/membership/member_list.hpp>

namespace stint::detail {

/// The shape of the tree that carries heartbeats and votes: a heap, with the coordinator at node 0.
/// A member's node is independent of its rank, so placement can change ranks while links stay open.
struct control_tree {
  int size = 1;
  int fan_out = 64;

  bool is_leaf(int node) const { return node * fan_out + 1 >= size; }

  /// `node` must not be the root.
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

/// Gives each member its node. The coordinator gets the root. Any other gets the node in `linked`,
/// for which it already has connections, if that is free, and otherwise the lowest free node.
inline void assign_nodes(member_list& next, const node_map& linked) {
  std::vector<bool> taken(next.members.size());
  std::vector<member_entry*> unplaced;
  taken[0] = true;
  for (auto& each : next.members) {
    each.node = 0;
    if (&each == &next.at(next.coordinator)) continue;
    const auto preferred = linked.find(each.who.id());
    if (preferred == linked.end() || preferred->second >= next.size() ||
        taken[std::size_t(preferred->second)]) {
      unplaced.push_back(&each);
    } else {
      taken[std::size_t(each.node = preferred->second)] = true;
    }
  }
  for (int node = 0; auto* each : unplaced) {
    while (taken[std::size_t(++node)]) continue;
    each->node = node;
  }
}

}  // namespace stint::detail
