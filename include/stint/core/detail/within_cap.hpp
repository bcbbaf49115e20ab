#pragma once

#include <stint/core/within_cap.hpp>

namespace stint::detail {
using stint::change_within_cap;
}  // namespace stint::detail
