#pragma once

#include <stint/core/config.hpp>
#include <stint/elastic/component.hpp>

namespace stint {

struct watchdog_options {
  /// Once there are step times to go by, a rank may keep the others waiting for this many times the
  /// longest recent step,
  double hang_factor = 10;
  /// but for at least this, and at most the job's `hang_timeout`.
  seconds min_hang_timeout{60};
  /// Lets dumps take stacks, for which they install a handler of SIGRTMAX-3 if it has none.
  bool dump_stacks = true;
};

namespace components {

/// The component that ends a generation in which a rank hangs, and dumps what the ranks were doing.
STINT_INLINE component_list watchdog(const watchdog_options& setup);

}  // namespace components
}  // namespace stint

#ifndef STINT_SEPARATE_COMPILATION
#include <stint/elastic/watchdog.ipp>
#endif
