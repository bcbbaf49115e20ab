#pragma once

#include <algorithm>
#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <vector>

#include <stint/elastic/detail/membership/control_tree.hpp>
#include <stint/elastic/detail/membership/messages.hpp>

namespace stint::detail {

/// A member's place in a generation, and the little that it knows of the others.
struct local_view : membership_view {
  tree_node self{};
  control_tree tree{};
  tree_node parent{};  ///< Nobody, for the coordinator.
  std::map<process_id, tree_node> children{};
  // Only the coordinator has these.
  std::set<process_id> members{};
  std::vector<process> spares{};

  static local_view from(const view_update& answer, int fan_out) {
    local_view mine{answer, answer.subtree.at(0), {answer.size, fan_out}};
    mine.parent = answer.parent;
    mine.spares = answer.spares;
    for (const auto& each : answer.subtree) {
      if (mine.is_coordinator()) mine.members.insert(each.where.id);
      if (each.rank != mine.rank() && mine.tree.parent_of(each.node) == mine.self.node) {
        mine.children[each.where.id] = each;
      }
    }
    return mine;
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

  /// Divides this member's welcome among its children, by their nodes.
  std::map<int, view_update> pass_on(const view_update& answer) const {
    std::map<int, view_update> parts;
    for (const auto& [id, child] : children) parts[child.node] = {answer, {child}, self};
    for (const auto& each : answer.subtree) {
      if (each.rank == rank() || children.contains(each.where.id)) continue;
      parts.at(tree.branch_to(each.node, self.node)).subtree.push_back(each);
    }
    return parts;
  }
};

/// What the coordinator of `sealed` is sent.
inline view_update welcome_for(const member_list& sealed,
                               const std::optional<verdict>& settlement) {
  const auto seat_of = [&](int rank) {
    const auto& [who, since, node] = sealed.at(rank);
    return tree_node{rank, who.control, since, node};
  };
  view_update answer{{sealed.generation, sealed.size(), seat_of(sealed.coordinator), 0, settlement,
                      sealed.confined}};
  answer.subtree.push_back(answer.coordinator);
  for (int rank = 0; rank < sealed.size(); ++rank) {
    if (rank != sealed.coordinator) answer.subtree.push_back(seat_of(rank));
    answer.last_arrival = std::max(answer.last_arrival, sealed.at(rank).since);
  }
  answer.spares = sealed.spares;
  return answer;
}

}  // namespace stint::detail
