#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include <stint/core/config.hpp>
#include <stint/core/detail/serial_executor.hpp>
#include <stint/core/event.hpp>
#include <stint/core/version.hpp>
#include <stint/store/store.hpp>

namespace stint {
class event_log;

namespace detail {

/// Records each of `steps`, oldest first, that the end of the run's log lacks because the process
/// that should have recorded it died.
STINT_INLINE void record_missing(event_log& log, std::vector<event> steps);

/// The newest `step` event. It reads only the end of the log.
STINT_INLINE std::optional<version> last_logged_step(const any_store& run);

}  // namespace detail

/// Appends this process's events to files of its own under `events/`, from a background thread.
/// Any thread may record. If the store fails or stalls, events are dropped; training never waits.
/// In a store at a URL, `step` events gather for up to a second.
class event_log {
 public:
  STINT_INLINE explicit event_log(any_store run);

  STINT_INLINE void record(event entry);

  /// Whether everything was handed to the store in time.
  STINT_INLINE bool flush(seconds timeout) const;

 private:
  friend void detail::record_missing(event_log& log, std::vector<event> steps);
  class appender;

  std::shared_ptr<appender> appender_;
  detail::serial_executor thread_{"stint-log"};
};

struct event_history {
  std::vector<event> events;  ///< In order of time.
  /// Where lines that are no events were skipped, as `path:line`. A killed writer can leave one.
  std::vector<std::string> unreadable;
};

/// Holds the whole log in memory. `replay_run` reads a log of any length.
STINT_INLINE event_history read_events(const any_store& run);

/// A sentence for the events that a person watching the job wants to see.
STINT_INLINE std::optional<std::string> notice_of(const event& entry);

}  // namespace stint

#ifndef STINT_SEPARATE_COMPILATION
#include <stint/metrics/event_log.ipp>
#endif
