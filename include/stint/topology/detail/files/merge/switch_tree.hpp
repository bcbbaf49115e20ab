#pragma once

#include <fmt/core.h>

#include <algorithm>
#include <boost/pending/disjoint_sets.hpp>
#include <cstddef>
#include <map>
#include <optional>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include <stint/core/detail/text.hpp>
#include <stint/core/error.hpp>
#include <stint/topology/detail/files/fragment.hpp>
#include <stint/topology/hostlist.hpp>

// Finds the level of each switch in a graph of cables, and folds the graph into a tree.
namespace stint::detail::files {

inline constexpr std::size_t max_leaves_of_a_host = 64;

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

/// Folds a graph of switches into a tree. Leaves that share most of their hosts become one node,
/// and so do the switches of a level that are joined through the levels below it.
class switch_tree {
 public:
  /// `files` is for messages.
  switch_tree(const switch_graph& graph, const std::string& files)
      : graph_{&graph},
        host_counts_(graph.names.size()),
        joined_{graph.names.size()},
        node_of_(graph.names.size(), no_index) {
    for (const auto& leaves : graph.leaves_of_hosts) {
      for (const auto leaf : leaves) ++host_counts_[leaf];
    }
    const auto heights = graph.children.empty() ? std::nullopt : heights_of(graph.children);
    levels_ = heights ? *heights : distances_from_leaves(graph, host_counts_);
    std::vector<indices> by_level(max_switch_levels);
    for (std::size_t each = 0; each < levels_.size(); ++each) {
      if (levels_[each] == no_index) continue;
      if (levels_[each] >= max_switch_levels) {
        throw config_error{fmt::format("{}: switch {} is above the limit of {} levels", files,
                                       graph.names[each], max_switch_levels)};
      }
      by_level[levels_[each]].push_back(each);
    }
    join_rails();
    for (std::size_t level = 0; level < max_switch_levels; ++level) {
      // Counted in hops, a leaf whose hosts are all down would seem to stand above the spines.
      add_level(by_level[level], heights || level < 2);
    }
    join_rootless();
  }

  /// Root first. A host that is cabled to several nodes belongs to that with most of its ports.
  std::vector<std::string> path_from(const indices& leaves) const {
    const auto rank = [&](std::size_t leaf) {
      const auto ports = std::ranges::count_if(
          leaves, [&](std::size_t other) { return node_of_[other] == node_of_[leaf]; });
      return std::tuple{levels_[leaf], -ports, host_counts_[leaf], leaf};
    };
    std::vector<std::string> path;
    if (leaves.empty()) return path;
    for (auto at = node_of_[std::ranges::min(leaves, {}, rank)]; at != no_index;) {
      path.push_back(nodes_[at].name);
      at = nodes_[at].parent;
    }
    std::ranges::reverse(path);
    return path;
  }

 private:
  struct node {
    std::string name;
    indices switches;
    std::size_t parent = no_index;
  };
  /// The switches and the parentless nodes of one connected part.
  struct part {
    indices switches, tops;
  };

  void join_rails() {
    std::map<indices, std::size_t> hosts_by_leaves;
    for (const auto& leaves : graph_->leaves_of_hosts) {
      if (leaves.size() > 1) ++hosts_by_leaves[leaves];
    }
    std::map<std::pair<std::size_t, std::size_t>, std::size_t> shared;
    for (const auto& [leaves, hosts] : hosts_by_leaves) {
      for (const auto a : leaves) {
        for (const auto b : leaves) {
          if (a < b && levels_[a] == 0 && levels_[b] == 0) shared[{a, b}] += hosts;
        }
      }
    }
    for (const auto& [pair, hosts] : shared) {
      const auto [a, b] = pair;
      if (2 * hosts > std::max(host_counts_[a], host_counts_[b])) joined_.union_set(a, b);
    }
  }

  std::map<std::size_t, part> parts_with(const indices& switches) {
    std::map<std::size_t, part> parts;
    for (const auto each : switches) parts[joined_.find_set(each)].switches.push_back(each);
    for (std::size_t at = 0; at < nodes_.size(); ++at) {
      if (nodes_[at].parent == no_index) {
        parts[joined_.find_set(nodes_[at].switches.front())].tops.push_back(at);
      }
    }
    return parts;
  }

  void add_level(const indices& switches, bool keeps_lone_parents) {
    if (switches.empty()) return;
    for (const auto each : switches) {
      for (const auto other : graph_->neighbours[each]) {
        if (levels_[other] < levels_[each]) joined_.union_set(each, other);
      }
    }
    for (const auto& [root, found] : parts_with(switches)) {
      const bool joins_nothing = found.tops.size() == 1 && !keeps_lone_parents;
      for (const auto each : found.switches) {
        node_of_[each] = joins_nothing ? found.tops.front() : nodes_.size();
      }
      if (!found.switches.empty() && !joins_nothing) add_node(found.switches, found.tops);
    }
  }

  /// Where the top switches are cabled only to each other, all of them together are the root.
  void join_rootless() {
    for (std::size_t each = 0; each < levels_.size(); ++each) {
      for (const auto other : graph_->neighbours[each]) joined_.union_set(each, other);
    }
    for (auto& [root, found] : parts_with({})) {
      if (found.tops.size() < 2) continue;
      for (const auto top : found.tops) {
        found.switches.insert(found.switches.end(), nodes_[top].switches.begin(),
                              nodes_[top].switches.end());
      }
      sort_unique(found.switches);
      add_node(found.switches, found.tops);
    }
  }

  void add_node(const indices& switches, const indices& children) {
    std::vector<std::string> names;
    for (const auto each : switches) names.push_back(graph_->names[each]);
    auto name = names.size() == 1 ? names.front() : topology::compress_hostlist(names);
    if (names.size() > 1 && name.size() > 48) {
      name = fmt::format("{}+{}", names.front(), names.size() - 1);
    }
    for (const auto child : children) nodes_[child].parent = nodes_.size();
    nodes_.push_back({std::move(name), switches});
  }

  const switch_graph* graph_;
  indices host_counts_, levels_;
  boost::disjoint_sets_with_storage<> joined_;
  indices node_of_;
  std::vector<node> nodes_;
};

}  // namespace stint::detail::files
