#pragma once

#include <map>
#include <optional>
#include <vector>

#include <stint/core/config.hpp>
#include <stint/core/event.hpp>
#include <stint/metrics/run_summary.hpp>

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

}  // namespace stint

#ifndef STINT_SEPARATE_COMPILATION
#include <stint/metrics/ledger.ipp>
#endif
