#pragma once

#include <algorithm>
#include <optional>
#include <thread>

#include <stint/core/detail/random.hpp>
#include <stint/core/time.hpp>

namespace stint::detail {

/// Paces the retries of a request. Pauses double from 50 ms to 2 s, and half of each is random.
class backoff {
 public:
  explicit backoff(seconds timeout) : timeout_{timeout} {}

  /// Sleeps before the next attempt. False, at once, when the timeout since the first call is over.
  bool pause() {
    if (!deadline_) deadline_ = deadline_after(timeout_);
    const seconds left = *deadline_ - clock::now();
    if (left <= seconds{0}) return false;
    const double share = 0.5 + static_cast<double>(random_bits() % 1024) / 2048;
    std::this_thread::sleep_for(std::min(left, longest_ * share));
    longest_ = std::min(2 * longest_, seconds{2});
    return true;
  }

 private:
  seconds timeout_;
  seconds longest_{0.05};
  std::optional<instant> deadline_;
};

}  // namespace stint::detail
