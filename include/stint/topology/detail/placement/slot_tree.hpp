#pragma once

#include <algorithm>
#include <cstddef>
#include <string>
#include <vector>

#include <stint/topology/detail/placement/located_hosts.hpp>
#include <stint/topology/detail/placement/sorting.hpp>

namespace stint::detail {

/// The tree that placement works on: switches, then NVLink domains, then hosts. A slot's *position*
/// is its index in a depth-first walk, so the slots below a node are a range of positions. A domain
/// hangs from the lowest switch above all its hosts. The slots must outlive the tree.
class slot_tree {
 public:
  static constexpr int root = 0;
  static constexpr int host_level = 0;
  static constexpr int domain_level = 1;

  struct node {
    int parent;
    int level;
    int first = 0;  ///< The positions below it, without `last`.
    int last = 0;
    std::vector<int> children{};
    const std::vector<std::string>* switches = nullptr;  ///< Of a host.

    int size() const { return last - first; }
  };

  explicit slot_tree(const std::vector<topology::slot>& slots) : slots_{&slots} {
    auto hosts = hosts_of(slots);
    const auto domains = sorted_domains(hosts);
    std::size_t depth = 0;
    for (const auto& each : hosts) depth = std::max(depth, each.where->switches.size());
    nodes_.push_back({-1, domain_level + 1 + static_cast<int>(depth)});

    std::vector<located_host*> host_of_node;
    std::vector<int> way{root};
    const path* last = nullptr;
    for (const auto& members : domains) {
      const auto& switches = hosts[members[0]].where->switches;
      if (last) way.resize(std::min(way.size(), 1 + shared_length(*last, switches)));
      last = &switches;
      const auto above_all = common_depth(hosts, members);
      while (way.size() <= above_all) way.push_back(add(way.back(), at(way.back()).level - 1));
      const int domain = add(way[above_all], domain_level);
      for (const int each : members) {
        host_of_node.resize(add(domain, host_level));
        host_of_node.push_back(&hosts[each]);
      }
    }
    number_slots(root, host_of_node);
  }

  int size() const { return count_of(order_); }
  int node_count() const { return count_of(nodes_); }
  const node& at(int number) const { return nodes_[number]; }

  const std::vector<int>& slot_numbers() const { return order_; }
  int slot_number(int position) const { return order_[position]; }
  const topology::slot& slot_at(int position) const { return (*slots_)[order_[position]]; }
  int host_at(int position) const { return hosts_[position]; }
  int domain_at(int position) const { return at(hosts_[position]).parent; }

  int common_ancestor(int one, int other) const {
    while (one != other) {
      int& lower = at(one).level < at(other).level ? one : other;
      lower = at(lower).parent;
    }
    return one;
  }

  /// The level of a hop between two hosts, by their own switches, wherever their domains hang.
  int level_between(int one, int other) const {
    if (at(one).parent == at(other).parent) return one == other ? host_level : domain_level;
    return at(root).level - static_cast<int>(shared_length(*at(one).switches, *at(other).switches));
  }

  /// What a hop costs at each level: more than all the hops that a ring could make below it.
  std::vector<double> hop_costs() const {
    std::vector<int> hops(at(root).level + 1);
    for (const auto& each : nodes_) {
      if (each.children.size() > 1) hops[each.level] += 2 * count_of(each.children);
    }
    std::vector<double> costs{0, 1};
    for (int level = domain_level; level < at(root).level; ++level) {
      costs.push_back(costs.back() * (hops[level] + 1));
    }
    return costs;
  }

 private:
  using path = std::vector<std::string>;

  static std::size_t shared_length(const path& one, const path& other) {
    return static_cast<std::size_t>(std::ranges::mismatch(one, other).in1 - one.begin());
  }

  /// A longer path comes before its beginnings, so hosts of unknown place come last.
  static bool comes_before(const located_host& one, const located_host& other) {
    const auto& [domain, switches] = *one.where;
    const auto& [other_domain, other_switches] = *other.where;
    const auto shared = shared_length(switches, other_switches);
    if (shared < switches.size() && shared < other_switches.size()) {
      return naturally_before(switches[shared], other_switches[shared]);
    }
    if (switches.size() != other_switches.size()) return shared < switches.size();
    return domain != other_domain ? naturally_before(domain, other_domain)
                                  : naturally_before(one.name, other.name);
  }

  /// Sorts the hosts, and lists those of each domain. Domains follow their first hosts.
  static std::vector<std::vector<int>> sorted_domains(std::vector<located_host>& hosts) {
    sort_stably(hosts, comes_before);
    std::vector<std::vector<int>> domains;
    std::vector<int> turns(hosts.size(), -1);
    for (int number = 0; const auto& each : hosts) {
      if (turns[each.domain] < 0) {
        turns[each.domain] = count_of(domains);
        domains.emplace_back();
      }
      domains[turns[each.domain]].push_back(number++);
    }
    return domains;
  }

  /// A host whose path ends early does not contradict the others.
  static std::size_t common_depth(const std::vector<located_host>& hosts,
                                  const std::vector<int>& members) {
    const auto& first = hosts[members[0]].where->switches;
    auto depth = first.size();
    for (const int each : members) {
      const auto& switches = hosts[each].where->switches;
      const auto shared = shared_length(first, switches);
      if (shared < switches.size()) depth = std::min(depth, shared);
    }
    return depth;
  }

  int add(int parent, int level) {
    nodes_[parent].children.push_back(node_count());
    nodes_.push_back({parent, level});
    return node_count() - 1;
  }

  void number_slots(int number, const std::vector<located_host*>& host_of_node) {
    auto& here = nodes_[number];
    here.first = size();
    for (const int child : here.children) number_slots(child, host_of_node);
    if (here.level == host_level) {
      here.switches = &host_of_node[number]->where->switches;
      auto& members = host_of_node[number]->slots;
      sort_stably(members, [&](int one, int other) {
        return (*slots_)[one].index < (*slots_)[other].index;
      });
      order_.insert(order_.end(), members.begin(), members.end());
      hosts_.resize(order_.size(), number);
    }
    here.last = size();
  }

  const std::vector<topology::slot>* slots_;
  std::vector<node> nodes_;
  std::vector<int> order_;
  std::vector<int> hosts_;
};

}  // namespace stint::detail
