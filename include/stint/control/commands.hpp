#pragma once

#include <stint/core/config.hpp>
#include <stint/elastic/component.hpp>

namespace stint::components {

/// The component that carries out an operator's commands, and the program's own rollbacks.
STINT_INLINE component_list commands();

}  // namespace stint::components

#ifndef STINT_SEPARATE_COMPILATION
#include <stint/control/commands.ipp>
#endif
