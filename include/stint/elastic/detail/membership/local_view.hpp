#pragma once

#include <algorithm>
#include <cstddef>
#include <map>
#include <optional>
#include <set>
#include <vector>

#include <stint/elastic/detail/membership/member_list.hpp>
#include <stint/elastic/detail/membership/messages.hpp>

// The control tree: its shape, each member's node in it, and what one member sees of it.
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

/// One member's view of its generation: its rank, and its neighbours in the control tree. Its size
/// does not grow with the job, except on the coordinator.
struct local_view : membership_view {
  tree_node self{};
  control_tree tree{};
  tree_node parent{};     ///< Empty on the coordinator.
  endpoint parent_rpc{};  ///< Where the parent serves RPCs. Empty on the coordinator.
  std::map<process_id, tree_node> children{};
  // Only the coordinator has these.
  std::set<process_id> members{};
  std::vector<process> spares{};

  static local_view from(const view_update& update, int fan_out) {
    local_view view{update, update.subtree.at(0), {update.size, fan_out}};
    if (view.newest_verdict && view.newest_verdict->is_large) view.newest_verdict.reset();
    view.parent = update.parent;
    view.parent_rpc = {view.parent.where.id, view.parent.where.ip, view.parent.rpc_port};
    view.spares = update.spares;
    for (const auto& each : update.subtree) {
      if (view.is_coordinator()) view.members.insert(each.where.id);
      if (each.rank != view.rank() && view.tree.parent_of(each.node) == view.self.node) {
        view.children[each.where.id] = each;
      }
    }
    return view;
  }

  int rank() const { return self.rank; }
  bool is_coordinator() const { return rank() == coordinator.rank; }
  bool has_member(process_id id) const { return members.contains(id); }
  bool is_neighbour(process_id id) const { return id == parent.where.id || children.contains(id); }

  int rank_of(process_id neighbour) const {
    return neighbour == parent.where.id ? parent.rank : children.at(neighbour).rank;
  }

  std::vector<endpoint> neighbours() const {
    std::vector<endpoint> all;
    all.reserve(children.size() + 1);
    for (const auto& [id, child] : children) all.push_back(child.where);
    if (!is_coordinator()) all.push_back(parent.where);
    return all;
  }

  /// The updates that this member forwards, by the node of the child that gets each.
  std::map<int, view_update> split_for_children(const view_update& update) const {
    std::map<int, view_update> parts;
    for (const auto& [id, child] : children) parts[child.node] = {*this, {child}, self};
    for (const auto& each : update.subtree) {
      if (each.rank == rank() || children.contains(each.where.id)) continue;
      parts.at(tree.branch_to(each.node, self.node)).subtree.push_back(each);
    }
    for (auto& [node, part] : parts) {
      if (std::ranges::any_of(part.subtree, &tree_node::awaits_verdict))
        part.newest_verdict = update.newest_verdict;
    }
    return parts;
  }
};

/// How the last vote before a fault has ended, and who has yet to learn that.
struct settlement {
  std::optional<verdict> newest{};
  std::set<process_id> awaited_by{};
};

/// The update that starts a sealed generation at its coordinator, whose subtree is everybody.
inline view_update coordinator_update(const member_list& sealed, const settlement& last_vote) {
  const auto node_of = [&](int rank) {
    const auto& [who, since, node] = sealed.at(rank);
    return tree_node{rank, who.control,    since,
                     node, who.state_port, last_vote.awaited_by.contains(who.id())};
  };
  view_update update{{sealed.generation, sealed.size(), node_of(sealed.coordinator), 0,
                      last_vote.newest, sealed.confined}};
  update.subtree.push_back(update.coordinator);
  for (int rank = 0; rank < sealed.size(); ++rank) {
    if (rank != sealed.coordinator) update.subtree.push_back(node_of(rank));
    update.last_arrival = std::max(update.last_arrival, sealed.at(rank).since);
  }
  update.spares = sealed.spares;
  return update;
}

}  // namespace stint::detail
