#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include <stint/core/detail/system.hpp>
#include <stint/core/event.hpp>
#include <stint/net/detail/endpoint.hpp>
#include <stint/topology/cluster.hpp>

namespace stint::detail {

/// One process of a job, with or without a rank: how to reach it, and where it runs.
struct process {
  endpoint control{};
  int state_port = 0;
  std::string host{};
  std::string launch{};  ///< Shared by the processes of one launcher and their replacements.
  process_mark mark{};   ///< Lets another process on the same host prove it dead.
  double started = 0;    ///< Unix time.
  std::string memory{};  ///< Names the shared-memory pool of its snapshots.
  topology::location where{};
  int local_rank = 0;
  bool has_nvlink = false;

  process_id id() const { return control.id; }
  endpoint rpc_endpoint() const { return {id(), control.ip, state_port}; }
};

struct member_entry {
  process who{};
  /// The first generation of the process's unbroken membership. What the process learned earlier
  /// may belong to a history that the others have abandoned.
  std::int64_t since = 0;
  int node = 0;  ///< In the control tree.
};

/// What a generation knows of the links between its hosts when it begins.
struct link_status {
  /// One may be dead, so they are checked before the ranks connect.
  bool are_suspect = false;
  /// One is known to be bad, and the ranks are placed so that their rings avoid it where possible.
  bool is_any_avoided = false;
};

/// The members of one generation, as its seal records them. Members themselves get a `local_view`.
struct member_list {
  std::int64_t generation = 0;
  std::vector<member_entry> members{};  ///< In rank order.
  int coordinator = 0;                  ///< A rank.
  std::vector<process> spares{};
  int confined = 1;  ///< Each aligned run of so many ranks is inside one NVLink domain.
  /// The hosts whose spares can get no rank, because of a bad link to a host that has ranks.
  std::vector<std::string> left_out{};
  link_status links{};  ///< Not in the seal.

  int size() const { return static_cast<int>(members.size()); }
  const member_entry& at(int rank) const { return members.at(static_cast<std::size_t>(rank)); }
  member describe(int rank) const { return {rank, at(rank).who.host, at(rank).who.mark.pid}; }

  bool has_member(process_id id) const {
    return std::ranges::any_of(members,
                               [&](const member_entry& each) { return each.who.id() == id; });
  }
};

}  // namespace stint::detail
