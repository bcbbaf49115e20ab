#pragma once

#include <map>
#include <optional>
#include <vector>

#include <stint/core/time.hpp>
#include <stint/net/detail/contact.hpp>

namespace stint::detail {

/// The peers that this process trades heartbeats with, and when it last heard from each.
class liveness {
 public:
  explicit liveness(seconds timeout) : timeout_{timeout} {}

  void watch(const contact& peer, instant now) { peers_[peer.id] = {peer, now}; }
  void forget(process_id id) { peers_.erase(id); }
  void forget_all() { peers_.clear(); }

  void heard(process_id id, instant now) {
    if (const auto found = peers_.find(id); found != peers_.end()) found->second.heard = now;
  }

  /// Call on every tick. A process that was itself frozen could hear nobody, and blames nobody.
  std::vector<process_id> silent(instant now) {
    const bool was_frozen = now - last_tick_ > timeout_ / 2;
    last_tick_ = now;
    std::vector<process_id> ids;
    for (auto& [id, peer] : peers_) {
      if (was_frozen) peer.heard = now;
      if (now - peer.heard > timeout_) ids.push_back(id);
    }
    return ids;
  }

  /// True once per interval.
  bool beat_is_due(instant now) {
    if (now - last_beat_ < timeout_ / 5) return false;
    last_beat_ = now;
    return true;
  }

  std::vector<contact> watched() const {
    std::vector<contact> all;
    all.reserve(peers_.size());
    for (const auto& each : peers_) all.push_back(each.second.where);
    return all;
  }

 private:
  struct watched_peer {
    contact where;
    instant heard;
  };

  seconds timeout_;
  std::map<process_id, watched_peer> peers_;
  instant last_tick_;
  instant last_beat_;
};

}  // namespace stint::detail
