#pragma once

#include <optional>
#include <string>
#include <vector>

namespace stint::detail {

/// A host to which a process's own host has a slow or dead link.
struct avoided_host {
  std::string host{};
  /// It is left out even if that makes the world smaller. Otherwise it is left out only if spares
  /// can take its ranks. If it stays, the two hosts are kept from being neighbours in any ring.
  bool must_leave = false;
  double until = 0;  ///< The Unix time at which the process withdraws this.
};

/// What a process asks of the next assignment of ranks. It travels with the process's join, and
/// `rank_assignment` grants as much of it as the mesh and the job's minimum allow.
struct rank_request {
  std::optional<int> other_than{};  ///< The rank that it wants to give up for another.
  std::vector<avoided_host> avoided{};
  /// It wants another rank after a wrong result, which is worth moving a survivor for in any job.
  bool was_wrong = false;

  bool empty() const { return !other_than && avoided.empty(); }
};

template <class Io>
void fields(Io io, avoided_host& other) {
  io("host", other.host);
  io("must_leave", other.must_leave);
  io("until", other.until);
}

template <class Io>
void fields(Io io, rank_request& request) {
  io("other_than", request.other_than);
  io("avoided", request.avoided);
  io("was_wrong", request.was_wrong);
}

}  // namespace stint::detail
