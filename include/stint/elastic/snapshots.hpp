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
