#pragma once

#include <stint/topology/detail/files/slurm_conf.hpp>

namespace stint::detail::files {

inline fragment read_any_format(const source& in) { return read_slurm_conf(in); }

}  // namespace stint::detail::files
