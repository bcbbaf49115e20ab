#pragma once

#include <algorithm>
#include <cstddef>
#include <limits>
#include <optional>
#include <string>
#include <vector>

namespace stint::detail::files {

using indices = std::vector<std::size_t>;
inline constexpr std::size_t no_index = std::numeric_limits<std::size_t>::max();
inline constexpr std::size_t max_switch_levels = 16;

/// Switches by their index, in the order of their names. No list has an index twice.
struct switch_graph {
  std::vector<std::string> names{};
  std::vector<indices> neighbours{};
  std::vector<indices> children{};  ///< Empty if the source does not say which way is down.
  std::vector<indices> leaves_of_hosts{};
};

/// The longest way down from each switch. Nothing if some way never ends.
inline std::optional<indices> heights_of(const std::vector<indices>& children) {
  std::vector<indices> parents(children.size());
  indices waiting_for(children.size());
  indices settled;
  for (std::size_t each = 0; each < children.size(); ++each) {
    for (const auto child : children[each]) parents[child].push_back(each);
    waiting_for[each] = children[each].size();
    if (children[each].empty()) settled.push_back(each);
  }
  indices heights(children.size());
  for (std::size_t next = 0; next < settled.size(); ++next) {
    for (const auto parent : parents[settled[next]]) {
      heights[parent] = std::max(heights[parent], heights[settled[next]] + 1);
      if (--waiting_for[parent] == 0) settled.push_back(parent);
    }
  }
  if (settled.size() < children.size()) return std::nullopt;
  return heights;
}

/// Hops from the nearest leaf, or `no_index`. A switch with hosts is a leaf, unless it has cables
/// to several switches with over twice as many: a spine often carries the subnet manager's host.
inline indices distances_from_leaves(const switch_graph& graph, const indices& host_counts) {
  indices distances(graph.names.size(), no_index);
  indices reached;
  for (std::size_t each = 0; each < distances.size(); ++each) {
    const auto busier = std::ranges::count_if(graph.neighbours[each], [&](std::size_t other) {
      return host_counts[other] > 2 * host_counts[each];
    });
    if (host_counts[each] == 0 || busier > 1) continue;
    distances[each] = 0;
    reached.push_back(each);
  }
  for (std::size_t next = 0; next < reached.size(); ++next) {
    for (const auto other : graph.neighbours[reached[next]]) {
      if (distances[other] != no_index) continue;
      distances[other] = distances[reached[next]] + 1;
      reached.push_back(other);
    }
  }
  return distances;
}

}  // namespace stint::detail::files
