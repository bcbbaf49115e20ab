#pragma once

#include <algorithm>
#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <vector>

#include <stint/elastic/detail/control_tree.hpp>
#include <stint/elastic/detail/messages.hpp>

namespace stint::detail {

/// A member's place in a generation, and the little that it knows of the others.
struct station : charter {
  tree_seat self{};
  control_tree tree{};
  tree_seat parent{};  ///< Nobody, for the coordinator.
  std::map<process_id, tree_seat> children{};
  // Only the coordinator has these.
  std::set<process_id> members{};
  std::vector<process> spares{};

  static station from(const welcome& answer, int fan_out) {
    station mine{answer, answer.subtree.at(0), {answer.size, fan_out}};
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

  std::vector<contact> neighbours() const {
    std::vector<contact> all;
    all.reserve(children.size() + 1);
    for (const auto& [id, child] : children) all.push_back(child.where);
    if (!is_coordinator()) all.push_back(parent.where);
    return all;
  }

  /// Divides this member's welcome among its children, by their nodes.
  std::map<int, welcome> pass_on(const welcome& answer) const {
    std::map<int, welcome> parts;
    for (const auto& [id, child] : children) parts[child.node] = {answer, {child}, self};
    for (const auto& each : answer.subtree) {
      if (each.rank == rank() || children.contains(each.where.id)) continue;
      parts.at(tree.branch_to(each.node, self.node)).subtree.push_back(each);
    }
    return parts;
  }
};

/// What the coordinator of `sealed` is sent.
inline welcome welcome_for(const roster& sealed, const std::optional<verdict>& settlement) {
  const auto seat_of = [&](int rank) {
    const auto& [who, since, node] = sealed.at(rank);
    return tree_seat{rank, who.control, since, node};
  };
  welcome answer{{sealed.generation, sealed.size(), seat_of(sealed.coordinator), 0, settlement,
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
