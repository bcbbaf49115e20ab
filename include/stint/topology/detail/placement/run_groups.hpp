#pragma once

#include <algorithm>
#include <array>
#include <set>
#include <utility>
#include <vector>

#include <stint/topology/detail/placement/slot_tree.hpp>

// Groups of runs of slots: forming them low in the tree, and choosing which runs stay spare.
namespace stint::detail {

/// Slots that will have consecutive ranks.
struct slot_run {
  std::vector<int> positions;
  int home;         ///< The lowest node above them all.
  double cost = 0;  ///< Of the hops within it, for comparing it with others of its length.
};

/// Indices of runs, in order.
using run_group = std::vector<int>;

/// Makes as many groups of runs as possible, each as low in the tree as it fits. The runs that a
/// node cannot group go to its parent.
class run_grouping {
 public:
  static std::vector<run_group> of(const slot_tree& tree, const std::vector<slot_run>& runs,
                                   int size, bool stays_in_domains) {
    run_grouping grouping{tree, runs, size, stays_in_domains};
    grouping.group_below(slot_tree::root);
    for (auto& each : grouping.groups_) sort_stably(each);
    return std::move(grouping.groups_);
  }

 private:
  run_grouping(const slot_tree& tree, const std::vector<slot_run>& runs, int size,
               bool stays_in_domains)
      : tree_{tree},
        runs_{runs},
        homed_(tree.node_count()),
        size_{size},
        stays_in_domains_{stays_in_domains} {
    for (int number = 0; const auto& each : runs) homed_[each.home].push_back(number++);
  }

  /// Returns the rest, which is less than a group.
  run_group group_below(int node) {
    const auto& here = tree_.at(node);
    if (here.level == slot_tree::host_level) return group_on_host(homed_[node]);
    std::vector<run_group> pieces;
    for (const int child : here.children) {
      if (auto rest = group_below(child); !rest.empty()) pieces.push_back(std::move(rest));
    }
    if (stays_in_domains_ && here.level > slot_tree::domain_level) return {};
    for (const int each : homed_[node]) pieces.push_back({each});
    return group_pieces(pieces);
  }

  /// Groups that start on the rail that they would have on a complete host come first.
  run_group group_on_host(const run_group& members) {
    const auto rail = [&](int at) { return tree_.slot_at(runs_[members[at]].positions[0]).index; };
    run_group rest;
    for (int at = 0; at < count_of(members);) {
      const int length = count_of(runs_[members[at]].positions);
      if (at + size_ <= count_of(members) && rail(at) % (size_ * length) == 0 &&
          rail(at + size_ - 1) - rail(at) == (size_ - 1) * length) {
        groups_.emplace_back(members.begin() + at, members.begin() + at + size_);
        at += size_;
        continue;
      }
      rest.push_back(members[at++]);
      if (count_of(rest) == size_) groups_.push_back(std::exchange(rest, {}));
    }
    return rest;
  }

  /// A group takes the largest pieces, and ends with the smallest that completes it.
  run_group group_pieces(std::vector<run_group>& pieces) {
    std::set<std::pair<int, int>> by_size;
    int total = 0;
    for (int number = 0; const auto& each : pieces) {
      by_size.emplace(count_of(each), number++);
      total += count_of(each);
    }
    const auto gather = [&](int count) {
      run_group group;
      while (count_of(group) < count) {
        const int missing = count - count_of(group);
        const auto found = by_size.lower_bound({std::min(missing, by_size.rbegin()->first), 0});
        const auto [length, number] = *found;
        by_size.erase(found);
        auto& piece = pieces[number];
        const auto end = piece.begin() + std::min(length, missing);
        group.insert(group.end(), piece.begin(), end);
        piece.erase(piece.begin(), end);
        if (!piece.empty()) by_size.emplace(count_of(piece), number);
      }
      return group;
    };
    for (; total >= size_; total -= size_) groups_.push_back(gather(size_));
    return gather(total);
  }

  const slot_tree& tree_;
  const std::vector<slot_run>& runs_;
  std::vector<run_group> homed_;  ///< By node.
  std::vector<run_group> groups_;
  int size_;
  bool stays_in_domains_;
};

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
