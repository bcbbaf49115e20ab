#pragma once

#include <string>
#include <string_view>
#include <vector>

#include <stint/core/config.hpp>
#include <stint/topology/cluster.hpp>

// These need the component `stint::topology_files`. docs/topology/topology-files.md has the
// formats, the rules of merging and the limits.
namespace stint::topology {

/// Recognises each file by its content, and merges them. A path may also be `HOSTLIST=FILE`, which
/// says whose the file is, or a model such as `gb200-nvl72:8`. Throws `config_error` with the file,
/// line and cause, or with the two files that contradict each other.
STINT_INLINE cluster read_files(const std::vector<std::string>& paths);

/// Reads `text` as `read_files` would read one file called `name`.
STINT_INLINE cluster read_text(std::string_view text, const std::string& name);

}  // namespace stint::topology

#ifndef STINT_SEPARATE_COMPILATION
#include <stint/topology/files.ipp>
#endif
