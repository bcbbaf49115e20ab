// Frozen: the component stint::kubernetes, as the manual of release 0.1 shows it.
#include <stint/topology/discovery.hpp>
#include <stint/topology/kubernetes.hpp>

namespace topology = stint::topology;

inline topology::host discover_in_a_pod() {
  const auto labelled = topology::locate_in_kubernetes().value_or(topology::location{});
  return topology::discover(stint::environment::of_process(), labelled);
}
