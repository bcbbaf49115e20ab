#pragma once

#include <map>
#include <set>
#include <string>
#include <vector>

#include <stint/topology/cluster.hpp>

namespace stint::topology {

/// The switches that the locations of the hosts name, each with its neighbours. It completes a
/// `cluster` whose hosts come from `discover`.
inline std::vector<network_switch> switches_on_paths(const std::vector<host>& hosts) {
  std::map<std::string, std::set<std::string>> neighbours;
  for (const auto& each : hosts) {
    const auto& path = each.where.switches;
    for (std::size_t i = 0; i < path.size(); ++i) {
      auto& others = neighbours[path[i]];
      if (i > 0) others.insert(path[i - 1]);
      if (i + 1 < path.size()) others.insert(path[i + 1]);
    }
  }
  std::vector<network_switch> switches;
  switches.reserve(neighbours.size());
  for (const auto& [name, others] : neighbours) {
    switches.push_back({name, {others.begin(), others.end()}});
  }
  return switches;
}

}  // namespace stint::topology
