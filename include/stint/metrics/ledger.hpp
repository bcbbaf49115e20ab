#pragma once

#include <functional>
#include <map>
#include <optional>
#include <stop_token>
#include <vector>

#include <stint/core/config.hpp>
#include <stint/core/event.hpp>
#include <stint/core/time.hpp>
#include <stint/metrics/run_progress.hpp>
#include <stint/metrics/run_summary.hpp>
#include <stint/store/store.hpp>

namespace stint {

/// Orders a run's events by one clock, that of its first coordinator, although the wall clocks of
/// its hosts may differ or jump. Each key is a corrected Unix time, and each value points into
/// `events`.
STINT_INLINE std::multimap<double, const event*> align_clocks(const std::vector<event>& events);

/// Computes a run's goodput, MFU and lost time. The events may come in any order, and from hosts
/// whose clocks differ. A run that has not finished is taken to own its ranks `until` that Unix
/// time.
STINT_INLINE run_summary summarise(const std::vector<event>& events,
                                   std::optional<double> until = {});

/// Reads a run's whole log as a stream, in memory that does not grow with its steps. If the next
/// step is overdue, `owns_ranks` is asked whether the time since the last one counts.
STINT_INLINE run_progress replay_run(const any_store& run, const run_observer& observer = {},
                                     const std::function<bool()>& owns_ranks = {});

/// As `replay_run`, but it reads only the summary that the job keeps and the log after that, or the
/// whole log if there is no valid summary. The result has no timeline, recoveries or unreadable
/// lines, only the last five incidents, and of the values only `loss` and `step_s`.
STINT_INLINE run_progress read_progress(const any_store& run,
                                        const std::function<bool()>& owns_ranks = {});

namespace detail {

/// Brings the summary for `read_progress` up to date. At least `since_last` has passed since the
/// last update. It throws `error` if it is stopped.
STINT_INLINE void update_summary(const any_store& run, seconds since_last,
                                 const std::stop_token& stop = {});

}  // namespace detail
}  // namespace stint

#ifndef STINT_SEPARATE_COMPILATION
#include <stint/metrics/ledger.ipp>
#endif
