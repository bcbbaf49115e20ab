#pragma once

#include <algorithm>
#include <cstddef>

#include <stint/elastic/rules.hpp>

namespace stint::detail {

/// The rules, and what the meshes add to them.
struct job_shape : membership_rules {
  int granule = 1;       ///< Every legal world size is a multiple of this.
  int replica_size = 1;  ///< The ranks that share a coordinate on the main mesh's elastic axis.
  int inner_size = 1;    ///< The product of the axes inside that one.

  /// The largest legal world that so many processes can form, or 0.
  int usable(std::size_t processes) const {
    int size = std::min(static_cast<int>(processes), ranks) / granule * granule;
    while (size > 0 && legal_size && !legal_size(size)) size -= granule;
    return size;
  }

  // The waits of a roll call. In a partition, their order lets a majority seal before anybody
  // gives up on its coordinator, and give up on a minority's before that can seal.
  seconds usher_wait() const { return heartbeat_timeout / 20; }
  seconds majority_wait() const { return heartbeat_timeout / 6; }
  seconds follower_wait() const { return heartbeat_timeout / 3; }
  seconds minority_wait() const { return heartbeat_timeout; }
};

}  // namespace stint::detail
