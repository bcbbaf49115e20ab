#pragma once

#include <optional>

#include <stint/core/config.hpp>
#include <stint/core/environment.hpp>
#include <stint/topology/cluster.hpp>

namespace stint::topology {

/// Asks the API server, as the pod's service account, for the labels of the Node `NODE_NAME`. It
/// needs the component `stint::kubernetes`. No value outside Kubernetes or without `NODE_NAME`.
///
/// Throws `config_error` if the server refuses, and `error` if it has not answered within
/// `STINT_KUBERNETES_TIMEOUT` seconds, 15 by default.
STINT_INLINE std::optional<location> locate_in_kubernetes(
    const environment& variables = environment::of_process());

}  // namespace stint::topology

#ifndef STINT_SEPARATE_COMPILATION
#include <stint/topology/kubernetes.ipp>
#endif
