#pragma once

#include <algorithm>
#include <map>
#include <optional>
#include <set>
#include <vector>

#include <stint/elastic/detail/membership/control_tree.hpp>
#include <stint/elastic/detail/membership/messages.hpp>

namespace stint::detail {

/// One member's view of its generation: its rank, and its neighbours in the control tree. Its size
/// does not grow with the job, except on the coordinator.
struct local_view : membership_view {
  tree_node self{};
  control_tree tree{};
  tree_node parent{};  ///< Empty on the coordinator.
  std::map<process_id, tree_node> children{};
  // Only the coordinator has these.
  std::set<process_id> members{};
  std::vector<process> spares{};

  static local_view from(const view_update& update, int fan_out) {
    local_view view{update, update.subtree.at(0), {update.size, fan_out}};
    view.parent = update.parent;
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
    for (const auto& [id, child] : children) parts[child.node] = {update, {child}, self};
    for (const auto& each : update.subtree) {
      if (each.rank == rank() || children.contains(each.where.id)) continue;
      parts.at(tree.branch_to(each.node, self.node)).subtree.push_back(each);
    }
    return parts;
  }
};

/// The update that starts a sealed generation at its coordinator, whose subtree is everybody.
inline view_update coordinator_update(const member_list& sealed,
                                      const std::optional<verdict>& newest_verdict) {
  const auto node_of = [&](int rank) {
    const auto& [who, since, node] = sealed.at(rank);
    return tree_node{rank, who.control, since, node};
  };
  view_update update{{sealed.generation, sealed.size(), node_of(sealed.coordinator), 0,
                      newest_verdict, sealed.confined}};
  update.subtree.push_back(update.coordinator);
  for (int rank = 0; rank < sealed.size(); ++rank) {
    if (rank != sealed.coordinator) update.subtree.push_back(node_of(rank));
    update.last_arrival = std::max(update.last_arrival, sealed.at(rank).since);
  }
  update.spares = sealed.spares;
  return update;
}

}  // namespace stint::detail
