#pragma once

#include <algorithm>
#include <cstdint>
#include <map>
#include <optional>
#include <utility>
#include <vector>

#include <stint/core/time.hpp>
#include <stint/elastic/rules.hpp>
#include <stint/net/detail/endpoint.hpp>

// The two detectors of `protocol`: for silent peers, and for a hang of its own training thread.
namespace stint::detail {

/// Tells `protocol` which of the peers that it watches have gone silent, and when to send its own
/// heartbeats. It can be wrong: a silent peer may be alive, and this process the one cut off.
class failure_detector {
 public:
  explicit failure_detector(seconds timeout) : timeout_{timeout} {}

  void watch(const endpoint& peer, instant now) { watch(peer, now, timeout_); }

  /// `first` replaces the timeout until the peer has been heard once.
  void watch(const endpoint& peer, instant now, seconds first) {
    peers_[peer.id] = {peer, deadline_after(first, now)};
    earliest_deadline_ = std::min(earliest_deadline_, deadline_after(first, now));
  }

  void forget(process_id id) { peers_.erase(id); }
  void forget_all() { peers_.clear(); }

  void heard_from(process_id id, instant now) {
    const auto found = peers_.find(id);
    if (found != peers_.end()) found->second.deadline = deadline_after(timeout_, now);
  }

  /// The peers whose deadline has passed. Call it on every tick: after a long gap between calls
  /// this process was itself frozen and could hear nobody, so all deadlines start again.
  std::vector<process_id> timed_out(instant now) {
    const bool was_frozen = now - last_tick_ > timeout_ / 2;
    last_tick_ = now;
    earliest_deadline_ = instant::max();
    std::vector<process_id> ids;
    for (auto& [id, peer] : peers_) {
      if (was_frozen) peer.deadline = deadline_after(timeout_, now);
      if (now >= peer.deadline) {
        ids.push_back(id);
      } else {
        earliest_deadline_ = std::min(earliest_deadline_, peer.deadline);
      }
    }
    return ids;
  }

  /// True five times per timeout.
  bool heartbeat_is_due(instant now) {
    if (now < next_heartbeat_) return false;
    next_heartbeat_ = deadline_after(timeout_ / 5, now);
    return true;
  }

  instant next_tick() const { return std::min(earliest_deadline_, next_heartbeat_); }

  std::vector<endpoint> watched() const {
    std::vector<endpoint> all;
    all.reserve(peers_.size());
    for (const auto& each : peers_) all.push_back(each.second.where);
    return all;
  }

 private:
  struct watched_peer {
    endpoint where;
    instant deadline;
  };

  seconds timeout_;
  std::map<process_id, watched_peer> peers_;
  instant last_tick_;
  instant next_heartbeat_;
  instant earliest_deadline_ = instant::max();
};

/// Tells `protocol` whether its own training thread hangs. After a stall the thread is suspect, and
/// keeps its process out of the next generation, until it joins or is marked responsive.
class thread_check {
 public:
  explicit thread_check(const membership_rules& rules)
      : grace_{std::min(rules.heartbeat_timeout, rules.hang_timeout)},
        hang_timeout_{rules.hang_timeout} {}

  bool is_suspect() const { return eviction_due_.has_value(); }
  bool is_hung(instant now) const { return eviction_due_ && now >= *eviction_due_; }

  /// Catches a thread that hangs in a generation that has ended, where no watchdog times it.
  bool is_late_to_join(instant now) const {
    return join_due_ && now >= std::max(*join_due_, section_end_);
  }

  instant next_tick(instant now) const {
    const auto section_end = section_end_ > now ? section_end_ : instant::max();
    return std::min(section_end, eviction_due_.value_or(instant::max()));
  }

  void on_stall(std::int64_t generation, instant now) {
    if (joining_ || responsive_in_ >= generation) return;
    suspect_in_ = generation;
    eviction_due_ = deadline_after(grace_, now);
  }

  void on_view(instant now) {
    if (!joining_ && !join_due_) join_due_ = deadline_after(hang_timeout_, now);
  }

  // The next two return whether they have cleared a suspicion.
  bool mark_responsive(std::int64_t generation) {
    responsive_in_ = std::max(responsive_in_, generation);
    return responsive_in_ >= suspect_in_ && std::exchange(eviction_due_, std::nullopt);
  }

  bool set_joining(bool joining) {
    joining_ = joining;
    if (joining) join_due_.reset();
    return joining && std::exchange(eviction_due_, std::nullopt);
  }

  void set_section_deadline(instant end) { section_end_ = end; }
  bool is_in_section(instant now) const { return now < section_end_; }

 private:
  seconds grace_;  ///< How long a thread may stay suspect before it counts as hung.
  seconds hang_timeout_;
  std::optional<instant> eviction_due_;
  std::optional<instant> join_due_;
  instant section_end_;
  std::int64_t suspect_in_ = 0;
  std::int64_t responsive_in_ = 0;
  bool joining_ = false;
};

}  // namespace stint::detail
