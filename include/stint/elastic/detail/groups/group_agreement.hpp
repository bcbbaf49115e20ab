#pragma once

#include <algorithm>
#include <cstdint>
#include <string>
#include <vector>

#include <stint/device/detail/digest_terms.hpp>
#include <stint/elastic/control_group.hpp>

namespace stint::detail {

/// Collective. Throws `config_error` on all ranks unless all ask for `group`, and each of a rank's
/// `members` names the same members. If they do, the round carries eight bytes: every member adds a
/// hash of the list, and the first takes all of those away.
inline void require_same_group(control_group& ranks, const std::string& group,
                               std::vector<int> members) {
  if (std::ranges::count(members, ranks.rank()) == 0) members = {ranks.rank()};
  std::uint64_t hash = 0;
  for (const int each : members) hash = scramble(hash + static_cast<std::uint64_t>(each) + 1);
  if (members[0] == ranks.rank()) hash *= 1 - members.size();
  if (ranks.sum(group, static_cast<std::int64_t>(hash)) == 0) return;

  for (const auto& [named, callers] : ranks.by_value(group, members)) {
    for (const int each : named) {
      if (std::ranges::binary_search(callers, each)) continue;
      throw config_error{"rank " + std::to_string(callers[0]) + " has rank " +
                         std::to_string(each) + " in " + group +
                         ", which names other members; give all members the same list"};
    }
  }
}

}  // namespace stint::detail
