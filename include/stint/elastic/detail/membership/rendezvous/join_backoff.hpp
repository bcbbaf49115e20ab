#pragma once

#include <algorithm>
#include <optional>
#include <string>
#include <utility>

#include <stint/elastic/rules.hpp>

namespace stint::detail {

/// Paces the attempts of `protocol` to get into a generation, with exponential back-off. It also
/// keeps how long the process has waited and why, for the `waiting` event and the final error.
class join_backoff {
 public:
  explicit join_backoff(const membership_rules& rules)
      : warn_after_{rules.heartbeat_timeout}, timeout_{rules.regroup_timeout} {}

  /// Ends the wait: the process has a rank, or is a spare.
  void reset() {
    since_.reset();
    delay_ = min_delay;
    has_warned_ = false;
    reason_.clear();
  }

  void set_reason(std::string reason) { reason_ = std::move(reason); }
  std::string reason() const { return reason_.empty() ? "no answer yet" : reason_; }

  seconds next_delay() { return std::exchange(delay_, std::min(2 * delay_, max_delay)); }

  bool has_timed_out(instant now) { return waited(now) > timeout_; }

  /// True once in each wait.
  bool should_warn(instant now) {
    return !reason_.empty() && waited(now) > warn_after_ && !std::exchange(has_warned_, true);
  }

 private:
  static constexpr seconds min_delay{0.01};
  static constexpr seconds max_delay{0.5};

  seconds waited(instant now) {
    if (!since_) since_ = now;
    return now - *since_;
  }

  seconds warn_after_;
  seconds timeout_;
  std::optional<instant> since_;
  seconds delay_ = min_delay;
  bool has_warned_ = false;
  std::string reason_;
};

}  // namespace stint::detail
