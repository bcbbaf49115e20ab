#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <map>
#include <random>
#include <utility>

#include <stint/core/time.hpp>

namespace simulation {

using namespace stint::detail;
using stint::seconds;

/// The simulation's clock, event queue and random numbers. One seed always gives one schedule.
class scheduler {
 public:
  explicit scheduler(unsigned seed) : random_{seed * 2654435761U + 1} {}

  instant now() const { return now_; }
  double elapsed() const { return seconds{now_ - start}.count(); }
  instant in(double delay) const { return deadline_after(seconds{delay}, now_); }

  int pick(int choices) { return static_cast<int>(random_() % static_cast<unsigned>(choices)); }
  bool one_in(int choices) { return pick(choices) == 0; }
  double between(double low, double high) { return low + (high - low) * pick(10'000) / 10'000; }

  /// Actions for one instant run in the order in which they were given.
  void at(instant when, std::function<void()> action) {
    actions_.emplace(std::max(when, now_), std::move(action));
  }

  bool run_next() {
    if (actions_.empty()) return false;
    auto next = actions_.extract(actions_.begin());
    now_ = next.key();
    next.mapped()();
    return true;
  }

 private:
  static constexpr instant start{std::chrono::hours{1}};

  std::minstd_rand random_;
  instant now_ = start;
  std::multimap<instant, std::function<void()>> actions_;
};

}  // namespace simulation
