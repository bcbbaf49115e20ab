#pragma once

#include <cstdint>
#include <map>
#include <set>
#include <utility>
#include <vector>

#include <stint/elastic/detail/membership/messages.hpp>

namespace stint::detail {

/// An inner member of the last tree, as it gathers its leaves' answers to a roll call. That spares
/// a new claimant a handshake with each of them. A doorman does the same for newcomers.
class join_relay {
 public:
  join_relay() = default;

  explicit join_relay(const std::vector<endpoint>& wards) {
    for (const auto& each : wards) {
      wards_[each.id] = each;
      awaited_.insert(each.id);
    }
  }

  const std::map<process_id, endpoint>& wards() const { return wards_; }
  bool has_news() const { return !news_.empty(); }

  /// Whether that was the last ward to wait for.
  bool note(const member_status& ward) {
    news_.push_back(ward);
    return awaited_.erase(ward.id) > 0 && awaited_.empty();
  }

  void admit(const process& newcomer) {
    wards_[newcomer.id()] = newcomer.control;
    newcomers_.push_back(newcomer);
  }

  hello take_news(std::int64_t generation) {
    return {generation, std::exchange(news_, {}), std::exchange(newcomers_, {})};
  }

 private:
  std::map<process_id, endpoint> wards_;
  std::set<process_id> awaited_;
  std::vector<member_status> news_;
  std::vector<process> newcomers_;
};

}  // namespace stint::detail
