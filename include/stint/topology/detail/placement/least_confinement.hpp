#pragma once

#include <stint/topology/detail/placement/located_hosts.hpp>
#include <stint/topology/placement.hpp>

namespace stint::detail {
using topology::least_confinement;
}  // namespace stint::detail
