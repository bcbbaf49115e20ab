#pragma once

#include <optional>
#include <vector>

#include <stint/store/store.hpp>
#include <stint/topology/cluster.hpp>

namespace stint::detail {

/// What some checks are about.
struct check_target {
  topology::host machine{};
  std::vector<topology::gpu> gpus{};
  std::vector<topology::nic> nics{};
  std::optional<int> ordinal{};  ///< Of the one GPU to load. Without it, all that are visible.
  bool uses_gpus = true;
  bool speaks_for_host = true;  ///< One of a host's processes sees to what they share.
  std::optional<any_store> storage{};
};

}  // namespace stint::detail
