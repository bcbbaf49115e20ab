#pragma once

#include <optional>
#include <vector>

#include <stint/store/store.hpp>
#include <stint/topology/cluster.hpp>

namespace stint::detail {

/// The hardware that one process checks and monitors: a whole host, or a rank's share of it.
struct check_target {
  topology::host machine{};
  std::vector<topology::gpu> gpus{};
  std::vector<topology::nic> nics{};
  std::optional<int> ordinal{};  ///< Of the one GPU to load. Without it, all that are visible.
  bool uses_gpus = true;
  bool is_host_leader = true;  ///< Only one process of a host checks what they all share.
  std::optional<any_store> storage{};
};

}  // namespace stint::detail
