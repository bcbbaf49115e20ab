#pragma once

#include <stint/core/config.hpp>
#include <stint/elastic/component.hpp>
#include <stint/health/options.hpp>

namespace stint::components {

/// The component that compares replicas and cross-checks, and goes back to a sound checkpoint if
/// they differ.
STINT_INLINE component_list corruption(const health_options& setup);

}  // namespace stint::components

#ifndef STINT_SEPARATE_COMPILATION
#include <stint/health/corruption.ipp>
#endif
