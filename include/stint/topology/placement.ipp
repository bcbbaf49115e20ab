#pragma once

#include <algorithm>
#include <numeric>
#include <string>
#include <vector>

#include <stint/topology/detail/placement/keeper_choice.hpp>
#include <stint/topology/detail/placement/mesh_fit.hpp>
#include <stint/topology/detail/placement/reassignment.hpp>
#include <stint/topology/detail/placement/refinement.hpp>
#include <stint/topology/detail/placement/run_building.hpp>
#include <stint/topology/detail/placement/slot_tree.hpp>
#include <stint/topology/placement.hpp>

namespace stint::detail {

/// Places a job of which no slot had a rank before. The result is in positions of the tree.
inline topology::placement place_afresh(const slot_tree& tree, const topology::request& wanted,
                                        int size) {
  topology::placement placed{run_builder::place(tree, wanted, size)};
  refine(tree, wanted, placed.ranks);
  std::vector<int> has_rank(tree.size());
  for (const int each : placed.ranks) has_rank[each] = 1;
  for (int each = 0; each < tree.size(); ++each) {
    if (has_rank[each] == 0) placed.spares.push_back(each);
  }
  return placed;
}

}  // namespace stint::detail

namespace stint::topology {

STINT_INLINE int confinement(const std::vector<slot>& slots, const request& wanted) {
  return detail::mesh_fit{slots, wanted}.default_confinement();
}

STINT_INLINE int least_confinement(const request& wanted, const std::string& name) {
  if (name == "none") return 1;
  const auto meshes = detail::meshes_of(wanted);
  detail::size_step_of(meshes);  // Refuses axes whose spans would overflow.
  int confined = 1;
  bool is_known = name.empty();
  std::string choices;
  for (const auto& axes : meshes) {
    auto inner = axes.rbegin();
    for (const int span : detail::inner_spans(axes)) {
      if (inner == axes.rbegin() || inner->name == name) confined = std::lcm(confined, span);
      is_known = is_known || inner->name == name;
      choices += (inner++)->name + ", ";
    }
  }
  if (is_known) return confined;
  throw config_error{"'" + name + "' is no inner axis to confine; choose from: " + choices +
                     "none"};
}

STINT_INLINE int capacity(const std::vector<slot>& slots, int confined) {
  return detail::whole_runs(detail::domain_sizes(slots), confined);
}

STINT_INLINE int world_size(const std::vector<slot>& slots, const request& wanted) {
  return detail::mesh_fit{slots, wanted}.world_size(wanted.confined);
}

STINT_INLINE placement place(const std::vector<slot>& slots, const request& wanted) {
  const int size = world_size(slots, wanted);
  const detail::slot_tree tree{slots};
  const bool has_survivors =
      std::ranges::any_of(slots, [](const slot& each) { return each.previous_rank.has_value(); });
  auto placed = has_survivors ? detail::reassignment::place(tree, wanted, size)
                              : detail::place_afresh(tree, wanted, size);
  for (int& each : placed.ranks) each = tree.slot_number(each);
  for (int& each : placed.spares) each = tree.slot_number(each);
  return placed;
}

STINT_INLINE std::vector<int> moved_ranks(const std::vector<slot>& slots, const request& wanted,
                                          const placement& placed) {
  const detail::replica_layout layout{wanted, detail::count_of(placed.ranks)};
  auto before = placed.ranks;
  for (int& each : before) each = slots[each].previous_rank.value_or(-1);
  return layout.moved(before);
}

STINT_INLINE std::vector<int> tree_order(const std::vector<slot>& slots) {
  return detail::slot_tree{slots}.slot_numbers();
}

STINT_INLINE std::vector<int> choose_keepers(const std::vector<slot>& by_rank) {
  return detail::keeper_choice::of(detail::slot_tree{by_rank});
}

}  // namespace stint::topology
