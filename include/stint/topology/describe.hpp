#pragma once

#include <string>

#include <stint/core/config.hpp>
#include <stint/topology/cluster.hpp>

// These need the component `stint::topology_files`.
namespace stint::topology {

/// Draws a cluster as text: switches, NVLink domains, then hosts. What is alike is shown once.
STINT_INLINE std::string as_tree(const cluster& whole);

/// Writes a cluster as one line of JSON, with a summary. `read_text` reads it back.
STINT_INLINE std::string as_json(const cluster& whole);

}  // namespace stint::topology

#ifndef STINT_SEPARATE_COMPILATION
#include <stint/topology/describe.ipp>
#endif
