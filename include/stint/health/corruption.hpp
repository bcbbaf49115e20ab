#pragma once

#include <stint/core/config.hpp>
#include <stint/elastic/component.hpp>
#include <stint/health/options.hpp>

namespace stint::components {

/// The component that finds silent corruption, and goes back to a sound state. It compares replicas
/// and cross-checks, takes checksums of what has no replica, and replays steps with a spike.
STINT_INLINE component_list corruption(const health_options& setup);

}  // namespace stint::components

#ifndef STINT_SEPARATE_COMPILATION
#include <stint/health/corruption.ipp>
#endif
