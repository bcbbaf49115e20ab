#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <utility>

namespace stint {
struct operation;
}

namespace stint::detail {

/// A point on a stream that a job times. A *pass* is one run of a pipeline's schedule.
enum class time_mark : std::uint8_t { wait_begins, wait_ends, pass_begins, pass_ends };

template <class Stream>
using time_marker = std::function<void(Stream&, time_mark)>;

/// Gives a job access to a communicator's hooks, for its flight recorder and its timing of waits.
struct call_hooks {
  template <class Communicator, class Timer>
  static void attach(Communicator& group, std::function<void(const operation&)> observer,
                     Timer timer) {
    group.observer_ = std::move(observer);
    group.timer_ = std::move(timer);
  }

  /// Expires with the communicator, if that derives from `collectives`.
  template <class Communicator>
  static std::optional<std::weak_ptr<const void>> lifetime_of(
      [[maybe_unused]] Communicator& group) {
    std::optional<std::weak_ptr<const void>> found;
    if constexpr (requires { group.lifetime_; }) found = group.lifetime_.watch();
    return found;
  }

  template <class Communicator, class Stream>
  static void mark([[maybe_unused]] Communicator& group, [[maybe_unused]] Stream& stream,
                   [[maybe_unused]] time_mark what) {
    if constexpr (requires { group.timer_; }) {
      if (group.timer_) group.timer_(stream, what);
    }
  }

  /// Calls `queue`, and counts what it puts on the stream as time spent waiting for `group`.
  template <class Communicator, class Stream, class Queue>
  static void timed(Communicator& group, Stream& stream, Queue queue) {
    mark(group, stream, time_mark::wait_begins);
    queue();
    mark(group, stream, time_mark::wait_ends);
  }
};

}  // namespace stint::detail
