#pragma once

#include <algorithm>
#include <cstddef>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <utility>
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

/// Moves members to other nodes, so that no edge of the tree joins two hosts that are `cut` off
/// from each other. Otherwise the same two would lose each other in every generation. The root
/// stays.
inline void avoid_edges(member_list& next, int fan_out,
                        const std::set<std::pair<std::string, std::string>>& cut) {
  if (cut.empty()) return;
  const control_tree tree{next.size(), fan_out};
  std::vector<member_entry*> at_node(next.members.size());
  for (auto& each : next.members) at_node[std::size_t(each.node)] = &each;
  const auto host_at = [&](int node) { return at_node[std::size_t(node)]->who.host; };
  const auto is_cut_from_parent = [&](int node) {
    const auto parent = host_at(tree.parent_of(node));
    return cut.contains({host_at(node), parent}) || cut.contains({parent, host_at(node)});
  };
  const auto has_cut_edge = [&](int node) {
    const int end = std::min(tree.size, (node + 1) * fan_out + 1);
    for (int child = node * fan_out + 1; child < end; ++child) {
      if (is_cut_from_parent(child)) return true;
    }
    return is_cut_from_parent(node);
  };
  const auto exchange = [&](int one, int other) {
    std::swap(at_node[std::size_t(one)]->node, at_node[std::size_t(other)]->node);
    std::swap(at_node[std::size_t(one)], at_node[std::size_t(other)]);
  };
  const auto move = [&](int node) {
    for (int other = tree.size - 1; node > 0 && other > 0; --other) {
      exchange(node, other);
      if (!has_cut_edge(node) && !has_cut_edge(other)) return true;
      exchange(node, other);
    }
    return false;
  };
  for (int node = 1; node < tree.size; ++node) {
    if (is_cut_from_parent(node) && !move(node)) move(tree.parent_of(node));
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
  std::vector<process> spares{};  ///< Without those of the hosts that are left out.
  std::vector<std::string> left_out{};

  static local_view from(const view_update& update, int fan_out) {
    local_view view{update, update.subtree.at(0), {update.size, fan_out}};
    if (view.newest_verdict && view.newest_verdict->is_large) view.newest_verdict.reset();
    view.parent = update.parent;
    view.parent_rpc = {view.parent.where.id, view.parent.where.ip, view.parent.rpc_port};
    view.spares = update.spares;
    view.left_out = update.left_out;
    std::erase_if(view.spares, [&](const process& each) { return view.leaves_out(each); });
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
  bool leaves_out(const process& who) const { return std::ranges::count(left_out, who.host) > 0; }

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
  std::set<std::string> hosts;
  for (int rank = 0; rank < sealed.size(); ++rank) {
    hosts.insert(sealed.at(rank).who.host);
    if (rank != sealed.coordinator) update.subtree.push_back(node_of(rank));
    update.last_arrival = std::max(update.last_arrival, sealed.at(rank).since);
  }
  update.hosts = static_cast<int>(hosts.size());
  update.links = sealed.links;
  update.spares = sealed.spares;
  update.left_out = sealed.left_out;
  return update;
}

}  // namespace stint::detail
