#pragma once

#include <stint/core/printable.hpp>

namespace stint::detail {
using stint::printable;
}  // namespace stint::detail
