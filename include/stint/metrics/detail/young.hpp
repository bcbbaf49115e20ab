#pragma once

#include <stint/metrics/young_interval.hpp>

namespace stint::detail {
inline constexpr auto& best_interval = young_interval;
}  // namespace stint::detail
