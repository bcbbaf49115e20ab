#pragma once

#include <string_view>
#include <tuple>
#include <unordered_map>
#include <vector>

#include <stint/topology/slot.hpp>

namespace stint::detail {

template <class Range>
int count_of(const Range& range) {
  return static_cast<int>(range.size());
}

struct located_host {
  std::string_view name;
  const topology::location* where = nullptr;
  std::vector<int> slots{};
  int domain = 0;  ///< Numbered from 0, in the order of the hosts.
};

/// Groups slots by host. Where a host's slots disagree, a slot that knows a domain is believed.
inline std::vector<located_host> hosts_of(const std::vector<topology::slot>& slots) {
  std::vector<located_host> hosts;
  std::unordered_map<std::string_view, int> host_numbers;
  for (int number = 0; const auto& each : slots) {
    const int host = host_numbers.try_emplace(each.host, count_of(hosts)).first->second;
    if (host == count_of(hosts)) hosts.push_back({each.host, &each.where});
    const auto*& known = hosts[host].where;
    if (std::tie(known->nvlink_domain, known->switches) <
        std::tie(each.where.nvlink_domain, each.where.switches)) {
      known = &each.where;
    }
    hosts[host].slots.push_back(number++);
  }

  std::unordered_map<std::string_view, int> domain_numbers;
  for (int next = 0; auto& each : hosts) {
    const auto& name = each.where->nvlink_domain;
    each.domain = name.empty() ? next : domain_numbers.try_emplace(name, next).first->second;
    if (each.domain == next) ++next;
  }
  return hosts;
}

/// The number of slots in each NVLink domain.
inline std::vector<int> domain_sizes(const std::vector<topology::slot>& slots) {
  std::vector<int> sizes;
  for (const auto& each : hosts_of(slots)) {
    if (each.domain == count_of(sizes)) sizes.push_back(0);
    sizes[each.domain] += count_of(each.slots);
  }
  return sizes;
}

}  // namespace stint::detail
