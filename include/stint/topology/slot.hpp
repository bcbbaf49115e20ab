#pragma once

#include <optional>
#include <string>
#include <vector>

#include <stint/core/mesh.hpp>
#include <stint/topology/cluster.hpp>

// What placement takes and gives.
namespace stint::topology {

/// Room for one rank: a GPU in a plan, or a process in a live job.
struct slot {
  std::string host{};
  location where{};
  int index = 0;  ///< The local rank, which names its GPU and its rail.
  std::optional<int> previous_rank{};
};

struct request {
  std::vector<axis> axes{{"data"}};
  std::vector<std::vector<axis>> overlays{};
  int ranks = 0;  ///< 0 for as many as fit beside the `spares`.
  /// Each aligned run of this many consecutive ranks must lie in one NVLink domain.
  int confined = 1;
  int previous_size = 0;  ///< Of the world that the slots' previous ranks belong to.
  /// The ranks keep to the fewest domains that have room for this many slots more.
  int spares = 0;
};

/// The slot of each rank, and the slots left over, as indices of the slots.
struct placement {
  std::vector<int> ranks{};
  std::vector<int> spares{};

  bool operator==(const placement&) const = default;
};

}  // namespace stint::topology
