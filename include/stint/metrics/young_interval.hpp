#pragma once

#include <algorithm>
#include <cmath>

#include <stint/core/time.hpp>

namespace stint {

/// The best time between checkpoints by Young's formula, at which saving costs as much as repeating
/// lost work does. `cost` is what a save adds to the run, and `between_losses` is the mean time
/// between faults that need a checkpoint. The result leaves room for `writing` a checkpoint before
/// the next is due.
inline seconds young_interval(seconds cost, seconds between_losses, seconds writing) {
  return std::max(seconds{std::sqrt(2 * cost.count() * between_losses.count())}, 1.5 * writing);
}

}  // namespace stint
