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
  std::size_t count() const { return count_; }

 private:
  std::array<seconds, 100> durations_{};
  std::size_t count_ = 0;
};

}  // namespace stint::detail
