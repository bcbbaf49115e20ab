#pragma once

#include <stint/core/config.hpp>
#include <stint/elastic/component.hpp>

namespace stint {

struct metrics_options {
  /// Of one rank, in FLOP/s. Needed for MFU.
  double peak_flops = 0;
};

namespace components {

/// The component that times every rank's steps, for the ledger and for finding stragglers.
STINT_INLINE component_list metrics(const metrics_options& setup);

}  // namespace components
}  // namespace stint

#ifndef STINT_SEPARATE_COMPILATION
#include <stint/elastic/metrics.ipp>
#endif
