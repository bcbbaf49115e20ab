#pragma once

#include <map>
#include <set>
#include <utility>
#include <vector>

#include <stint/elastic/detail/messages.hpp>

namespace stint::detail {

/// An inner member of the last tree, as it gathers its leaves' answers to a roll call. That spares
/// a new claimant a handshake with each of them.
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

  /// Whether no ward is left to wait for.
  bool note(attendee ward) {
    awaited_.erase(ward.id);
    news_.push_back(std::move(ward));
    return awaited_.empty();
  }

  std::vector<attendee> take_news() { return std::exchange(news_, {}); }

 private:
  std::map<process_id, contact> wards_;
  std::set<process_id> awaited_;
  std::vector<attendee> news_;
};

}  // namespace stint::detail
