#pragma once

#include <string>

#include <stint/core/config.hpp>
#include <stint/topology/cluster.hpp>

// These need the component `stint::topology_files`.
namespace stint::topology {

/// For people: the switches, then the NVLink domains, then the hosts. What is alike is shown once.
STINT_INLINE std::string as_tree(const cluster& whole);

/// One line, with a summary and all that is known. `read_text` reads it back.
STINT_INLINE std::string as_json(const cluster& whole);

}  // namespace stint::topology

#ifndef STINT_SEPARATE_COMPILATION
#include <stint/topology/describe.ipp>
#endif
