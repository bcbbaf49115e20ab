#pragma once

#include <algorithm>
#include <cstddef>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include <stint/core/detail/block.hpp>
#include <stint/core/mesh.hpp>
#include <stint/elastic/detail/roster.hpp>

// What one fault can take, and where a copy is safe from it.
namespace stint::detail {

inline bool differ_in(const std::vector<process>& members, std::string process::* field) {
  return std::ranges::any_of(members,
                             [&](const auto& each) { return each.*field != members[0].*field; });
}

/// Whether the loss of this rank or its host, or a change in the world's size, could leave a part
/// of these blocks without a holder.
inline bool is_fragile(const std::vector<block>& blocks, const mesh& ranks,
                       const std::vector<process>& members) {
  const bool spans_hosts = differ_in(members, &process::host);
  const auto host_of = [&](int rank) { return members[static_cast<std::size_t>(rank)].host; };
  std::set<std::vector<std::string>> splits;
  for (const auto& each : blocks) splits.insert(each.split_over);
  splits.erase(std::vector<std::string>{});

  return std::ranges::any_of(splits, [&](const std::vector<std::string>& axes) {
    if (std::ranges::any_of(axes, [&](const auto& name) { return ranks.is_elastic(name); }))
      return true;
    for (int other = 0; other < ranks.size(); ++other) {
      if (spans_hosts ? host_of(other) == host_of(ranks.rank()) : other == ranks.rank()) continue;
      if (ranks.shares_coordinates(other, axes)) return false;
    }
    return true;
  });
}

/// For each rank, the one that keeps its replica: on another host or, if there is only one, in
/// other memory. Empty if all share their memory. Each keeps one, unless a domain has most ranks.
inline std::vector<int> choose_keepers(const std::vector<process>& members) {
  const auto domain = differ_in(members, &process::host) ? &process::host : &process::memory;
  std::map<std::string, std::vector<int>> domains;
  for (int rank = 0; const auto& each : members) domains[each.*domain].push_back(rank++);
  if (domains.size() == 1) return {};

  const auto size_of_domain = [](const auto& each) { return each.second.size(); };
  const auto largest = std::ranges::max_element(domains, {}, size_of_domain);
  auto order = largest->second;
  const auto shift = order.size();
  domains.erase(largest);
  for (const auto& [name, ranks] : domains) order.insert(order.end(), ranks.begin(), ranks.end());

  const auto all = order.size();
  std::vector<int> keepers(all);
  for (std::size_t i = 0; i < all; ++i) {
    auto keeper = (i + shift) % all;
    if (2 * shift > all) keeper = i < shift ? shift + i % (all - shift) : i - shift;
    keepers[static_cast<std::size_t>(order[i])] = order[keeper];
  }
  return keepers;
}

}  // namespace stint::detail
