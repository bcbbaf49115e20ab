#pragma once

#include <algorithm>
#include <array>
#include <cstddef>

#include <stint/core/time.hpp>

namespace stint::detail {

/// How long the last hundred steps took.
class step_durations {
 public:
  void note(seconds step) { durations_[count_++ % durations_.size()] = step; }
  seconds longest() const { return std::ranges::max(durations_); }

  /// How long a rank may be kept waiting, going by these steps once there are a few.
  seconds timeout(double factor, seconds least, seconds most) const {
    return count_ < 5 ? most : std::min(most, std::max(least, factor * longest()));
  }

 private:
  std::array<seconds, 100> durations_{};
  std::size_t count_ = 0;
};

}  // namespace stint::detail
