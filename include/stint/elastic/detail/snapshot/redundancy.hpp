#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <map>
#include <set>
#include <string>
#include <vector>

#include <stint/checkpoint/detail/sharding/local_shards.hpp>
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

/// Whether the loss of one failure unit, or a change in the world's size, could leave a part of a
/// tensor that is split over these axes without a holder.
inline bool is_fragile(const std::vector<std::string>& split_over, const mesh& ranks,
                       const std::vector<process>& members) {
  if (split_over.empty()) return false;
  if (std::ranges::any_of(split_over, [&](const auto& name) { return ranks.is_elastic(name); }))
    return true;
  const auto unit = failure_unit_of(members);
  const auto are_lost_together = [&](const process& one, const process& other) {
    if (unit == failure_unit::domain) return share_a_domain(one, other);
    return unit == failure_unit::host ? one.host == other.host : &one == &other;
  };
  const auto axes = strided_axes(ranks, split_over);
  std::map<int, const process*> first_holders;  // By the coordinates on those axes.
  std::set<int> safe;
  for (int rank = 0; const auto& each : members) {
    int part = 0;
    for (const auto& axis : axes) part = part * axis.size + axis.index_of(rank);
    if (!are_lost_together(*first_holders.try_emplace(part, &each).first->second, each))
      safe.insert(part);
    ++rank;
  }
  return safe.size() < first_holders.size();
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
