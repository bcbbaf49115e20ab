#pragma once

#include <functional>

#include <stint/core/config.hpp>
#include <stint/core/error.hpp>

namespace stint {

/// Runs a program's `body`, and turns an exception into a message and an exit status. Under
/// `stint run` the message goes to the launcher, which prints it once for all ranks.
STINT_INLINE int guarded_main(const std::function<void()>& body) noexcept;

}  // namespace stint

#ifndef STINT_SEPARATE_COMPILATION
#include <stint/launch/guarded_main.ipp>
#endif
