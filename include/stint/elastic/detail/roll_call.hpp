#pragma once

#include <algorithm>
#include <map>
#include <optional>
#include <set>
#include <tuple>
#include <utility>
#include <vector>

#include <stint/elastic/detail/messages.hpp>
#include <stint/elastic/detail/seating.hpp>
#include <stint/elastic/rules.hpp>

namespace stint::detail {

/// The rules, and what the mesh adds to them.
struct job_shape : membership_rules {
  int granule = 1;     ///< Every legal world size is a multiple of this.
  int inner_size = 1;  ///< The product of the axes inside the elastic one.

  int usable(std::size_t processes) const {
    return std::min(static_cast<int>(processes), ranks) / granule * granule;
  }
};

/// A coordinator's handshake: who of the previous generation is still there, and who else is.
class roll_call {
 public:
  /// `suspect` has already been silent for a heartbeat timeout.
  roll_call(job_shape shape, roster previous, const hello& coordinator, process_id suspect,
            instant now)
      : shape_{std::move(shape)}, previous_{std::move(previous)}, suspect_{suspect}, began_{now} {
    for (const auto& each : previous_.members) {
      awaited_members_.insert(each.who.id());
      since_[each.who.id()] = each.since;
    }
    add(coordinator);
  }

  const roster& previous() const { return previous_; }
  std::size_t present() const { return present_.size(); }

  void await_spare(process_id id) { awaited_spares_.insert(id); }

  void add(const hello& greeting) {
    const auto id = greeting.who.id();
    remove(id);
    present_.push_back(greeting);
  }

  void remove(process_id id) {
    const bool was_awaited = awaited_members_.erase(id) + awaited_spares_.erase(id) > 0;
    if (!was_awaited) std::erase_if(present_, [&](const hello& h) { return h.who.id() == id; });
  }

  /// Whether there is nobody left who is worth waiting for.
  bool is_complete(instant now) const {
    if (now - began_ > shape_.heartbeat_timeout) return true;
    if (!awaited_spares_.empty() && std::ssize(present_) < shape_.ranks) return false;
    if (awaited_members_.empty()) return true;
    // A suspect gets no second chance from a majority. A minority may be the side that is cut off.
    return awaited_members_ == std::set{suspect_} && survivors() > 1;
  }

  /// The ranks of the previous generation that are not here.
  std::vector<int> absentees() const {
    std::set<process_id> here;
    for (const auto& each : present_) here.insert(each.who.id());
    std::vector<int> ranks;
    for (int rank = 0; rank < previous_.size(); ++rank) {
      if (!here.contains(previous_.at(rank).who.id())) ranks.push_back(rank);
    }
    return ranks;
  }

  bool anybody_is_silent() const { return !awaited_members_.empty(); }

  /// Nothing while there are too few. Without survivors, that is fewer than wanted, at first.
  std::optional<welcome> conclude(instant now) const {
    const int size = shape_.usable(present_.size());
    const bool cold_start = survivors() == 0 && now - began_ <= shape_.join_timeout;
    if (size < (cold_start ? shape_.ranks : shape_.min_ranks)) return std::nullopt;
    std::vector<process> processes;
    processes.reserve(present_.size());
    for (const auto& each : present_) processes.push_back(each.who);
    return welcome{
        assign_seats(present_.front().generation, previous_, processes, size, shape_.inner_size),
        settlement()};
  }

  std::ptrdiff_t survivors() const {
    return std::ranges::count_if(present_,
                                 [&](const hello& h) { return since_.contains(h.who.id()); });
  }

 private:
  /// A verdict counts only from a process that has been a member ever since it saw it.
  std::optional<verdict> settlement() const {
    std::optional<verdict> newest;
    for (const auto& [generation, who, seen] : present_) {
      const auto since = since_.find(who.id());
      if (!seen || since == since_.end() || seen->generation < since->second) continue;
      if (!newest ||
          std::tie(seen->generation, seen->round) > std::tie(newest->generation, newest->round)) {
        newest = seen;
      }
    }
    return newest;
  }

  job_shape shape_;
  roster previous_;
  process_id suspect_;
  instant began_;
  std::map<process_id, std::int64_t> since_;
  std::set<process_id> awaited_members_;
  std::set<process_id> awaited_spares_;
  std::vector<hello> present_;
};

}  // namespace stint::detail
