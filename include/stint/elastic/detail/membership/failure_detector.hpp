#pragma once

#include <algorithm>
#include <map>
#include <vector>

#include <stint/core/time.hpp>
#include <stint/net/detail/endpoint.hpp>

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

}  // namespace stint::detail
