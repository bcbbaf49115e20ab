#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <list>
#include <map>
#include <vector>

#include <stint/elastic/detail/job_shape.hpp>
#include <stint/elastic/detail/roster.hpp>

namespace stint::detail {

/// Gives ranks to the processes that are present, so that as few survivors move as can.
///
/// The replicas with the most survivors stay whole, and keep their numbers where those still exist.
/// A vacancy goes to a survivor of a dropped replica that had the same coordinates on the fixed
/// axes, then to any survivor, then to a newcomer.
class seating {
 public:
  /// The first of those `present` coordinates, unless it is left without a rank.
  static roster assign(std::int64_t generation, const roster& previous,
                       const std::vector<process>& present, int size, const job_shape& shape) {
    seating plan{generation, size, shape};
    plan.sort_out(previous, present);
    plan.keep_fullest_replicas();
    plan.fill_vacancies(true);
    plan.unseated_.splice(plan.unseated_.end(), plan.newcomers_);
    plan.fill_vacancies(false);

    auto& next = plan.next_;
    for (const auto& each : plan.unseated_) next.spares.push_back(each.held.who);
    for (int rank = 0; rank < size; ++rank) {
      if (next.at(rank).who.id() == present.front().id()) next.coordinator = rank;
    }
    return std::move(next);
  }

 private:
  struct candidate {
    seat held;
    int place;  ///< Within its last replica.
  };

  seating(std::int64_t generation, int size, const job_shape& shape)
      : next_{generation, std::vector<seat>(static_cast<std::size_t>(size))},
        replica_size_{shape.replica_size},
        inner_{shape.inner_size},
        replicas_{size / replica_size_} {}

  seat& seat_at(int replica, int place) {
    const int rank = (place / inner_ * replicas_ + replica) * inner_ + place % inner_;
    return next_.members[static_cast<std::size_t>(rank)];
  }

  void sort_out(const roster& previous, const std::vector<process>& present) {
    std::map<process_id, int> ranks;
    for (int rank = 0; rank < previous.size(); ++rank) ranks[previous.at(rank).who.id()] = rank;
    const int replicas = std::max(1, previous.size() / replica_size_);
    for (const auto& who : present) {
      const auto found = ranks.find(who.id());
      if (found == ranks.end()) {
        newcomers_.push_back({{who, next_.generation}, 0});
        continue;
      }
      const int rank = found->second;
      const int place = rank / inner_ / replicas * inner_ + rank % inner_;
      survivors_[rank / inner_ % replicas].push_back({previous.at(rank), place});
    }
  }

  void keep_fullest_replicas() {
    std::multimap<std::ptrdiff_t, int> by_losses;
    for (const auto& [replica, left] : survivors_) by_losses.emplace(-std::ssize(left), replica);
    for (int kept = 0; const auto& [losses, replica] : by_losses) {
      if (++kept <= replicas_) continue;
      unseated_.splice(unseated_.end(), survivors_[replica]);
      survivors_.erase(replica);
    }
    for (int vacated = -1; const auto& [replica, left] : survivors_) {
      if (replica >= replicas_) {
        for (++vacated; survivors_.contains(vacated);) ++vacated;
      }
      const int number = replica < replicas_ ? replica : vacated;
      for (const auto& each : left) seat_at(number, each.place) = each.held;
    }
  }

  void fill_vacancies(bool only_in_own_place) {
    for (int replica = 0; replica < replicas_; ++replica) {
      for (int place = 0; place < replica_size_; ++place) {
        if (seat_at(replica, place).who.id() != 0) continue;
        const auto found = std::ranges::find_if(unseated_, [&](const candidate& each) {
          return !only_in_own_place || each.place == place;
        });
        if (found == unseated_.end()) continue;
        seat_at(replica, place) = found->held;
        unseated_.erase(found);
      }
    }
  }

  roster next_;
  int replica_size_;
  int inner_;
  int replicas_;
  std::map<int, std::list<candidate>> survivors_;  ///< By their last replica.
  std::list<candidate> unseated_;
  std::list<candidate> newcomers_;
};

}  // namespace stint::detail
