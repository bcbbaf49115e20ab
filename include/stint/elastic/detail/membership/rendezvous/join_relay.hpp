#pragma once

#include <cstdint>
#include <map>
#include <set>
#include <utility>
#include <vector>

#include <stint/elastic/detail/membership/messages.hpp>

namespace stint::detail {

/// Batches the join messages of a follower's children for the candidate, which is so spared a TLS
/// handshake with each. The children are its leaves in the last tree, or newcomers at a cold start.
class join_relay {
 public:
  join_relay() = default;

  explicit join_relay(const std::vector<endpoint>& children) {
    for (const auto& each : children) {
      children_[each.id] = each;
      awaited_.insert(each.id);
    }
  }

  const std::map<process_id, endpoint>& children() const { return children_; }
  bool has_batch() const { return !batch_.empty(); }

  /// Adds a child's status to the batch. Returns whether that child was the last one awaited.
  bool add(const member_status& child) {
    batch_.push_back(child);
    return awaited_.erase(child.id) > 0 && awaited_.empty();
  }

  void add_newcomer(const process& newcomer) {
    children_[newcomer.id()] = newcomer.control;
    newcomers_.push_back(newcomer);
  }

  join_message take_batch(std::int64_t generation) {
    return {generation, std::exchange(batch_, {}), std::exchange(newcomers_, {})};
  }

 private:
  std::map<process_id, endpoint> children_;
  std::set<process_id> awaited_;
  std::vector<member_status> batch_;
  std::vector<process> newcomers_;
};

}  // namespace stint::detail
