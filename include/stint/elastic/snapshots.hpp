#pragma once

#include <cstdint>
#include <string>

#include <stint/core/config.hpp>
#include <stint/elastic/component.hpp>

namespace stint {

struct snapshot_options {
  /// Keeps snapshots in host memory whenever one fault could take a part of the state.
  bool snapshots = true;
  /// The fewest steps between two snapshots, and between two that are also copied to a peer.
  std::int64_t snapshot_every = 1;
  std::int64_t replicate_every = 1;
  /// Commits wait for a snapshot rather than let the loss of a rank or a host cost more than this.
  std::int64_t max_lost_steps = 32;
  /// A file on a tmpfs that the host's processes share, and that outlives them. Without one, a
  /// process's snapshots live on only in its peers.
  std::string snapshot_memory{};
  /// The most that a host's replicas take of its network, unless the job is waiting for them. 0 is
  /// no limit. It is a tenth of the 200 Gbit/s front-end link of a GB200 tray.
  double replica_gbit_per_s = 20;
};

namespace components {

/// The component that copies the state to host memory and to a peer, and restores from those
/// copies.
STINT_INLINE component_list snapshots(const snapshot_options& setup);

}  // namespace components
}  // namespace stint

#ifndef STINT_SEPARATE_COMPILATION
#include <stint/elastic/snapshots.ipp>
#endif
