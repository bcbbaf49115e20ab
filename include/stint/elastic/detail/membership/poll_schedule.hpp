#pragma once

#include <algorithm>
#include <chrono>
#include <cstdint>

#include <stint/core/time.hpp>
#include <stint/elastic/rules.hpp>

namespace stint::detail {

/// Says when a waiting process may look at the store, so that a job's processes together do so
/// about a thousand times a second, whatever their number. Each gets one turn in a period that
/// grows with the job. The turns are spread over that period, so some process always looks soon.
class poll_schedule {
 public:
  /// `id` tells this process from the job's others.
  poll_schedule(const membership_rules& rules, std::uint64_t id)
      : period_{period_of(rules)}, offset_{period_ * fraction_of(id) / fractions} {}

  static instant::duration period_of(const membership_rules& rules) {
    const auto processes = std::int64_t{rules.ranks} + rules.spares;
    return std::chrono::milliseconds{std::clamp<std::int64_t>(processes, 1, max_ranks)};
  }

  /// How long to wait in place of `wanted`: until the next turn, if the job is too large for that.
  seconds pause(seconds wanted, instant now) const {
    return wanted >= period_ ? wanted : until_next_turn(now);
  }

  /// For a loop with a pace of its own. True at the first call, and then once for each turn.
  bool take_turn(instant now = clock::now()) {
    if (now < next_turn_) return false;
    next_turn_ = now + until_next_turn(now);
    return true;
  }

 private:
  static constexpr int fractions = 1 << 16;

  /// Fibonacci hashing, which spreads any ids evenly.
  static int fraction_of(std::uint64_t id) {
    return static_cast<int>(id * 0x9e3779b97f4a7c15U >> 48U);
  }

  instant::duration until_next_turn(instant now) const {
    return period_ - (now.time_since_epoch() + offset_) % period_;
  }

  instant::duration period_;
  instant::duration offset_;
  instant next_turn_;
};

}  // namespace stint::detail
