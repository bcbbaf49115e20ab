#pragma once

#include <stint/core/config.hpp>
#include <stint/elastic/component.hpp>

namespace stint::components {

/// The component that heals a rank from the memory of its peers, so that a fault loses no step.
STINT_INLINE component_list recovery();

}  // namespace stint::components

#ifndef STINT_SEPARATE_COMPILATION
#include <stint/elastic/recovery.ipp>
#endif
