#pragma once

#include <algorithm>
#include <map>
#include <vector>

#include <stint/core/time.hpp>
#include <stint/net/detail/endpoint.hpp>

namespace stint::detail {

/// The peers that this process trades heartbeats with, and when each must next be heard from.
class failure_detector {
 public:
  explicit failure_detector(seconds timeout) : timeout_{timeout} {}

  void watch(const endpoint& peer, instant now) { watch(peer, now, timeout_); }

  /// `first` replaces the timeout until the peer has been heard once.
  void watch(const endpoint& peer, instant now, seconds first) {
    peers_[peer.id] = {peer, deadline_after(first, now)};
    earliest_ = std::min(earliest_, deadline_after(first, now));
  }

  void forget(process_id id) { peers_.erase(id); }
  void forget_all() { peers_.clear(); }

  void heard(process_id id, instant now) {
    const auto found = peers_.find(id);
    if (found != peers_.end()) found->second.due = deadline_after(timeout_, now);
  }

  /// Call on every tick. A process that was itself frozen could hear nobody, and blames nobody.
  std::vector<process_id> silent(instant now) {
    const bool was_frozen = now - last_tick_ > timeout_ / 2;
    last_tick_ = now;
    earliest_ = instant::max();
    std::vector<process_id> ids;
    for (auto& [id, peer] : peers_) {
      if (was_frozen) peer.due = deadline_after(timeout_, now);
      if (now >= peer.due) {
        ids.push_back(id);
      } else {
        earliest_ = std::min(earliest_, peer.due);
      }
    }
    return ids;
  }

  /// True once per interval.
  bool beat_is_due(instant now) {
    if (now < next_beat_) return false;
    next_beat_ = deadline_after(timeout_ / 5, now);
    return true;
  }

  instant next_tick() const { return std::min(earliest_, next_beat_); }

  std::vector<endpoint> watched() const {
    std::vector<endpoint> all;
    all.reserve(peers_.size());
    for (const auto& each : peers_) all.push_back(each.second.where);
    return all;
  }

 private:
  struct watched_peer {
    endpoint where;
    instant due;
  };

  seconds timeout_;
  std::map<process_id, watched_peer> peers_;
  instant last_tick_;
  instant next_beat_;
  instant earliest_ = instant::max();
};

}  // namespace stint::detail
