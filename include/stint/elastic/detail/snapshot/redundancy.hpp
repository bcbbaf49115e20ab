#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <set>
#include <string>
#include <vector>

#include <stint/core/detail/block.hpp>
#include <stint/core/mesh.hpp>
#include <stint/elastic/detail/membership/rendezvous/rank_assignment.hpp>

// What one fault can take, and where a copy is safe from it.
namespace stint::detail {

inline bool share_a_domain(const process& one, const process& other) {
  const auto& domain = one.where.nvlink_domain;
  return one.host == other.host || (!domain.empty() && domain == other.where.nvlink_domain);
}

/// The largest part of a job whose loss the rest should outlive.
enum class failure_unit : std::uint8_t { process, host, domain };

inline failure_unit failure_unit_of(const std::vector<process>& members) {
  auto unit = failure_unit::process;
  for (const auto& each : members) {
    if (!share_a_domain(each, members[0])) return failure_unit::domain;
    if (each.host != members[0].host) unit = failure_unit::host;
  }
  return unit;
}

/// Whether one NVLink fault would ruin the GPU memory of all members, replicas and all.
inline bool share_one_fabric(const std::vector<process>& members) {
  return members.size() > 1 && std::ranges::all_of(members, [&](const process& each) {
           return each.has_nvlink && share_a_domain(each, members[0]);
         });
}

/// Whether the loss of this rank's failure unit, or a change in the world's size, could leave a
/// part of these blocks without a holder.
inline bool is_fragile(const std::vector<block>& blocks, const mesh& ranks,
                       const std::vector<process>& members) {
  const auto unit = failure_unit_of(members);
  const auto& self = members[std::size_t(ranks.rank())];
  const auto is_lost_too = [&](const process& other) {
    if (unit == failure_unit::domain) return share_a_domain(self, other);
    return unit == failure_unit::host ? other.host == self.host : &other == &self;
  };
  std::set<std::vector<std::string>> splits;
  for (const auto& each : blocks) splits.insert(each.split_over);
  splits.erase(std::vector<std::string>{});

  return std::ranges::any_of(splits, [&](const std::vector<std::string>& axes) {
    if (std::ranges::any_of(axes, [&](const auto& name) { return ranks.is_elastic(name); }))
      return true;
    for (int other = 0; other < ranks.size(); ++other) {
      if (is_lost_too(members[std::size_t(other)])) continue;
      if (ranks.shares_coordinates(other, axes)) return false;
    }
    return true;
  });
}

/// For each rank, the one that keeps its replica: in another NVLink domain, on another host or, if
/// there is only one, in other memory. Empty if all share their memory.
inline std::vector<int> choose_keepers(const std::vector<process>& members) {
  const bool is_one_host = failure_unit_of(members) == failure_unit::process;
  std::vector<topology::slot> slots;
  slots.reserve(members.size());
  for (const auto& each : members) {
    slots.push_back(is_one_host ? topology::slot{each.memory} : slot_of(each));
  }
  return topology::choose_keepers(slots);
}

}  // namespace stint::detail
