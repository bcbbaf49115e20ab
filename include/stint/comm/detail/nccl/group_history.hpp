#pragma once

#include <cstdint>
#include <map>
#include <sstream>
#include <string>
#include <vector>

#include <stint/comm/communicator.hpp>
#include <stint/comm/detail/signature.hpp>

// Decides which of a generation's mesh groups the next generation keeps, instead of making them
// again. `nccl_connector` gathers every rank's offer, so all members of a group decide alike.
namespace stint::detail {

/// What one rank has done with a planned split's communicator, over all its generations.
struct group_history {
  std::string name;
  position place;
  std::uint64_t collectives = 0;   ///< A digest of the communicator's id, and of the calls so far.
  std::int64_t surplus_bytes = 0;  ///< Those that it has sent, less those that it has received.

  void note(const operation& request) {
    if (!request.has_transfers())
      collectives = extend_digest(collectives, signature::of(request).digest());
    for (const auto& each : request.sends) surplus_bytes += std::int64_t(each.data.bytes());
    for (const auto& each : request.receives) surplus_bytes -= std::int64_t(each.data.bytes());
  }

  bool fits(const planned_split& plan) const { return name == plan.name && place == plan.place; }

  /// This rank's words for the exchange, if it wants to keep the communicator for that plan.
  std::string offer_for(const planned_split& plan) const {
    return std::to_string(key_for(plan)) + " " + std::to_string(surplus_bytes) + " ";
  }

  std::uint64_t key_for(const planned_split& plan) const {
    return extend_digest(collectives, static_cast<std::uint64_t>(plan.color));
  }
};

/// The offers of all ranks.
class group_offers {
 public:
  explicit group_offers(const std::vector<std::string>& texts) {
    for (const auto& text : texts) {
      std::istringstream words{text};
      std::uint64_t key = 0;
      for (std::int64_t surplus = 0; words >> key >> surplus;) {
        ++totals_[key].ranks;
        totals_[key].surplus_bytes += surplus;
      }
    }
  }

  /// Whether all members of the new group offer the communicator that this rank does, and have got
  /// equally far in it. A broadcast or a send can end before its peer has called, and its data
  /// would then reach the next generation.
  bool agree_with(const group_history& own, const planned_split& plan) const {
    const auto found = totals_.find(own.key_for(plan));
    return found != totals_.end() && found->second.ranks == plan.place.count &&
           found->second.surplus_bytes == 0;
  }

 private:
  struct total {
    int ranks = 0;
    std::int64_t surplus_bytes = 0;
  };

  std::map<std::uint64_t, total> totals_;
};

}  // namespace stint::detail
