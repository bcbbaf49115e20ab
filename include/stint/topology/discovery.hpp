#pragma once

#include <stint/core/config.hpp>
#include <stint/core/environment.hpp>
#include <stint/topology/cluster.hpp>

namespace stint::topology {

/// Describes the host of this process, by asking hwloc, libibverbs, NVML and the scheduler's
/// variables. A source that is absent or broken adds a line to `unknowns`. It does not start CUDA.
///
/// `labelled` is what the caller has learnt from node labels, as by `locate_in_kubernetes`.
STINT_INLINE host discover(const environment& variables = environment::of_process(),
                           const location& labelled = {});

}  // namespace stint::topology

#ifndef STINT_SEPARATE_COMPILATION
#include <stint/topology/discovery.ipp>
#endif
