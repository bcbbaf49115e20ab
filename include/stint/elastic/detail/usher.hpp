#pragma once

#include <cstdint>
#include <map>
#include <set>
#include <utility>
#include <vector>

#include <stint/elastic/detail/messages.hpp>

namespace stint::detail {

/// An inner member of the last tree, as it gathers its leaves' answers to a roll call. That spares
/// a new claimant a handshake with each of them. A doorman does the same for newcomers.
class usher {
 public:
  usher() = default;

  explicit usher(const std::vector<contact>& wards) {
    for (const auto& each : wards) {
      wards_[each.id] = each;
      awaited_.insert(each.id);
    }
  }

  const std::map<process_id, contact>& wards() const { return wards_; }
  bool has_news() const { return !news_.empty(); }

  /// Whether that was the last ward to wait for.
  bool note(const attendee& ward) {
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
  std::map<process_id, contact> wards_;
  std::set<process_id> awaited_;
  std::vector<attendee> news_;
  std::vector<process> newcomers_;
};

}  // namespace stint::detail
