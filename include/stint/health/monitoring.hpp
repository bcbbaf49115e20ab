#pragma once

#include <stint/core/config.hpp>
#include <stint/elastic/component.hpp>
#include <stint/health/options.hpp>

namespace stint::components {

/// The component that checks the hardware before this process joins, watches it afterwards, finds
/// stragglers, and has sick processes replaced.
STINT_INLINE component_list health(const health_options& setup);

}  // namespace stint::components

#ifndef STINT_SEPARATE_COMPILATION
#include <stint/health/monitoring.ipp>
#endif
