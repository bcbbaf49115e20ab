#pragma once

#include <algorithm>
#include <list>
#include <map>
#include <utility>
#include <vector>

#include <stint/elastic/detail/roster.hpp>

namespace stint::detail {

/// Gives `size` of the processes that are `present` a rank; the first is the coordinator.
///
/// Survivors keep their ranks where those still exist. A vacant rank goes to the coordinator, then
/// to a survivor with the same coordinates on the inner axes, then to any survivor, then to a
/// newcomer. `inner_size` is the number of ranks that one step of the elastic axis spans.
inline roster assign_seats(std::int64_t generation, const roster& previous,
                           const std::vector<process>& present, int size, int inner_size) {
  std::map<process_id, int> old_ranks;
  for (int rank = 0; rank < previous.size(); ++rank) old_ranks[previous.at(rank).who.id()] = rank;

  roster next{generation, std::vector<seat>(static_cast<std::size_t>(size))};
  struct mover {
    seat held;
    int old_rank;
  };
  std::list<mover> movers;
  std::list<mover> newcomers;
  for (const auto& who : present) {
    const auto old = old_ranks.find(who.id());
    if (old == old_ranks.end()) {
      (&who == present.data() ? movers : newcomers).push_back({{who, generation}, -1});
    } else if (const seat held{who, previous.at(old->second).since}; old->second < size) {
      next.members[static_cast<std::size_t>(old->second)] = held;
    } else {
      movers.push_back({held, old->second});
    }
  }

  const auto is_vacant = [](const seat& each) { return each.who.id() == 0; };
  const bool coordinator_moves = !next.rank_of(present.front().id());
  if (coordinator_moves && std::ranges::none_of(next.members, is_vacant)) {
    next.spares.push_back(std::exchange(next.members.back(), {}).who);
  }
  const auto seat_where = [&](auto suits) {
    for (int rank = 0; auto& place : next.members) {
      const auto found =
          std::ranges::find_if(movers, [&](const mover& m) { return suits(m, rank); });
      ++rank;
      if (!is_vacant(place) || found == movers.end()) continue;
      place = found->held;
      movers.erase(found);
    }
  };
  const auto aligned = [&](const mover& m, int rank) {
    return m.old_rank % inner_size == rank % inner_size;
  };
  const auto coordinates = [&](const mover& m, int) { return m.held.who.id() == present[0].id(); };
  seat_where([&](const mover& m, int rank) { return coordinates(m, rank) && aligned(m, rank); });
  seat_where(coordinates);
  seat_where(aligned);
  movers.splice(movers.end(), newcomers);
  seat_where([](const mover& /*anyone*/, int /*rank*/) { return true; });

  for (const auto& left : movers) next.spares.push_back(left.held.who);
  next.coordinator = next.rank_of(present.front().id()).value_or(0);
  return next;
}

}  // namespace stint::detail
