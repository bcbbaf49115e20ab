#pragma once

#include <algorithm>
#include <cmath>

#include <stint/core/time.hpp>

namespace stint::detail {

/// Young's interval between checkpoints, at which saving costs as much as repeating does. A save
/// must also have been written before the next is due.
inline seconds best_interval(seconds cost, seconds between_losses, seconds writing) {
  return std::max(seconds{std::sqrt(2 * cost.count() * between_losses.count())}, 1.5 * writing);
}

}  // namespace stint::detail
