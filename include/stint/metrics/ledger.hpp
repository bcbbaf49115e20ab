#pragma once

#include <optional>
#include <vector>

#include <stint/core/config.hpp>
#include <stint/core/event.hpp>
#include <stint/metrics/run_summary.hpp>

namespace stint {

/// The events may come in any order, and from hosts whose clocks differ. A run that has not
/// finished is taken to own its ranks `until` that Unix time.
STINT_INLINE run_summary summarise(const std::vector<event>& events,
                                   std::optional<double> until = {});

}  // namespace stint

#ifndef STINT_SEPARATE_COMPILATION
#include <stint/metrics/ledger.ipp>
#endif
