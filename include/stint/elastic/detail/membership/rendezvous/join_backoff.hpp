#pragma once

#include <algorithm>
#include <optional>
#include <string>
#include <utility>

#include <stint/elastic/rules.hpp>

namespace stint::detail {

/// How long a process has been without a generation, why, and when to try again.
class join_backoff {
 public:
  explicit join_backoff(const membership_rules& rules)
      : complain_after_{rules.heartbeat_timeout}, limit_{rules.regroup_timeout} {}

  /// The process has a rank, or is a spare.
  void renew() {
    since_.reset();
    pause_ = shortest_pause;
    complained_ = false;
    obstacle_.clear();
  }

  void note(std::string obstacle) { obstacle_ = std::move(obstacle); }
  std::string obstacle() const { return obstacle_.empty() ? "no answer yet" : obstacle_; }

  seconds next_pause() { return std::exchange(pause_, std::min(2 * pause_, longest_pause)); }

  bool is_exhausted(instant now) { return waited(now) > limit_; }

  /// True once in each wait.
  bool should_complain(instant now) {
    return !obstacle_.empty() && waited(now) > complain_after_ && !std::exchange(complained_, true);
  }

 private:
  static constexpr seconds shortest_pause{0.01};
  static constexpr seconds longest_pause{0.5};

  seconds waited(instant now) {
    if (!since_) since_ = now;
    return now - *since_;
  }

  seconds complain_after_;
  seconds limit_;
  std::optional<instant> since_;
  seconds pause_ = shortest_pause;
  bool complained_ = false;
  std::string obstacle_;
};

}  // namespace stint::detail
