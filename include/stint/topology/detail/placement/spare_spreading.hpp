#pragma once

#include <array>
#include <set>
#include <vector>

#include <stint/topology/detail/placement/run_grouping.hpp>

namespace stint::detail {

/// Spreads the spares evenly, as whole hosts, over the domains that a group of runs visits. The
/// group's ring makes no more hops at any level than before.
class spare_spreading {
 public:
  spare_spreading(const slot_tree& tree, const std::vector<slot_run>& runs,
                  const std::vector<run_group>& groups)
      : tree_{tree}, runs_{runs}, unused_(tree.node_count()), used_slots_(tree.node_count()) {
    std::vector<int> is_used(runs.size());
    for (const auto& group : groups) {
      for (const int each : group) is_used[each] = 1;
    }
    for (int each = 0; each < count_of(runs); ++each) {
      if (is_used[each] != 0)
        used_slots_[domain_of(each)] += count_of(runs[each].positions);
      else
        unused_[domain_of(each)].push_back(each);
    }
  }

  /// Leaves the group with `size` runs. It has at least as many, each inside a domain.
  void spread(run_group& group, int size) {
    const int length = count_of(runs_[group[0]].positions);
    auto shares = widen(group, length);
    int excess = count_of(group) - size;

    // The smallest hosts go first, so that the fewest stay. Each domain keeps one.
    std::set<std::array<int, 4>> turns;
    const auto queue = [&](int number) {
      const auto& [domain, hosts] = shares[number];
      if (hosts.size() < 2) return;
      const int used = used_slots_[domain];
      turns.insert({count_of(hosts.back()), tree_.at(domain).size() - used, -used, -number});
    };
    for (int number = 0; number < count_of(shares); ++number) queue(number);
    while (!turns.empty() && turns.begin()->front() <= excess) {
      const int number = -turns.begin()->back();
      turns.erase(turns.begin());
      for (const int each : shares[number].hosts.back()) release(each, length);
      excess -= count_of(shares[number].hosts.back());
      shares[number].hosts.pop_back();
      queue(number);
    }

    group.clear();
    for (const auto& each : shares) {
      for (const auto& host : each.hosts) group.insert(group.end(), host.begin(), host.end());
    }
    sort_stably(group);
    for (; excess > 0; --excess, group.pop_back()) release(group.back(), length);
  }

 private:
  struct share {
    int domain;
    std::vector<run_group> hosts{};  ///< The largest first. A run over several counts as one.
  };

  int domain_of(int run) const { return tree_.domain_at(runs_[run].positions[0]); }

  void release(int run, int length) {
    unused_[domain_of(run)].push_back(run);
    used_slots_[domain_of(run)] -= length;
  }

  /// Adds the unused runs of its domains to the group.
  std::vector<share> widen(run_group& group, int length) {
    for (int at = count_of(group) - 1; at >= 0; --at) {
      const int domain = domain_of(group[at]);
      used_slots_[domain] += count_of(unused_[domain]) * length;
      group.insert(group.end(), unused_[domain].begin(), unused_[domain].end());
      unused_[domain].clear();
    }
    sort_stably(group);

    std::vector<share> shares;
    for (int last = -1; const int each : group) {
      if (shares.empty() || shares.back().domain != domain_of(each))
        shares.push_back({domain_of(each)});
      const int home = runs_[each].home;
      if (home != last || home == domain_of(each)) shares.back().hosts.emplace_back();
      shares.back().hosts.back().push_back(each);
      last = home;
    }
    for (auto& each : shares) {
      sort_stably(each.hosts,
                  [](const auto& one, const auto& other) { return one.size() > other.size(); });
    }
    return shares;
  }

  const slot_tree& tree_;
  const std::vector<slot_run>& runs_;
  std::vector<run_group> unused_;  ///< By domain.
  std::vector<int> used_slots_;
};

}  // namespace stint::detail
