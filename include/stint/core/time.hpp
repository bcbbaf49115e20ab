#pragma once

#include <chrono>

// The library's unit of time, and helpers for deadlines on the monotonic clock.
namespace stint {

using seconds = std::chrono::duration<double>;

namespace detail {

using clock = std::chrono::steady_clock;
using instant = clock::time_point;

inline instant deadline_after(seconds timeout, instant start = clock::now()) {
  return start + std::chrono::duration_cast<clock::duration>(timeout);
}

inline seconds elapsed_since(instant start) { return clock::now() - start; }

template <class Action>
seconds time_taken(Action action) {
  const auto start = clock::now();
  action();
  return elapsed_since(start);
}

inline double unix_time() {
  return seconds{std::chrono::system_clock::now().time_since_epoch()}.count();
}

}  // namespace detail
}  // namespace stint
