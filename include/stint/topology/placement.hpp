#pragma once

#include <string>
#include <vector>

#include <stint/core/config.hpp>
#include <stint/topology/slot.hpp>

// Decides which slot has which rank, as docs/topology/placement.md describes. No result depends on
// the order of the slots, except that slots equal in host and index keep theirs. A host without an
// NVLink domain is a domain of its own.
namespace stint::topology {

/// The default for `request::confined`. It covers the innermost axis of each mesh, and further
/// inner axes while the ranks still fit. Throws `config_error` if the innermost ones do not fit.
STINT_INLINE int confinement(const std::vector<slot>& slots, const request& wanted);

/// The least `request::confined` that keeps each group of the axis `name`, and of the innermost
/// axes, inside an NVLink domain. An empty name asks for the innermost axes alone, and "none" for
/// no axis. Throws `config_error` if there is no such inner axis.
STINT_INLINE int least_confinement(const request& wanted, const std::string& name);

/// The most ranks that the domains hold in whole runs of `confined`.
STINT_INLINE int capacity(const std::vector<slot>& slots, int confined);

/// The number of ranks that `place` would give. Throws `config_error` if the request does not fit.
STINT_INLINE int world_size(const std::vector<slot>& slots, const request& wanted);

/// Gives the inner axes the nearest slots or, if any slot has a previous rank, moves the fewest
/// ranks. Throws `config_error` if the request does not fit.
STINT_INLINE placement place(const std::vector<slot>& slots, const request& wanted);

/// The ranks of `placed` whose slot has left its replica or its place there, or had no rank.
STINT_INLINE std::vector<int> moved_ranks(const std::vector<slot>& slots, const request& wanted,
                                          const placement& placed);

/// The indices of the slots in the order that breaks ties: by switch, NVLink domain, host and local
/// index, with names in natural order (`n2` before `n10`).
STINT_INLINE std::vector<int> tree_order(const std::vector<slot>& slots);

/// For each rank, the one that keeps its snapshot replica: in another domain or, if there is only
/// one, on another host. Each keeps one, unless a domain has most ranks. Empty for a single host.
STINT_INLINE std::vector<int> choose_keepers(const std::vector<slot>& by_rank);

}  // namespace stint::topology

#ifndef STINT_SEPARATE_COMPILATION
#include <stint/topology/placement.ipp>
#endif
