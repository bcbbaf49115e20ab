#pragma once

#include <cstdint>
#include <functional>

#include <stint/checkpoint/info.hpp>
#include <stint/core/config.hpp>
#include <stint/elastic/component.hpp>

namespace stint {

struct checkpointing_options {
  /// Saves after the first step, and then every few minutes if that costs little enough.
  static constexpr std::int64_t automatic = -1;
  /// In steps; 0 for never. A save is skipped if the previous one is still being written.
  std::int64_t checkpoint_every = automatic;
  /// Chooses the interval from what saves cost and how often the job has had to fall back on one.
  /// `checkpoint_every` then only says when the first is due.
  bool tune_checkpoints = false;
  /// The time between such falls that it assumes until it has seen some.
  seconds expected_mtbf{24 * 3600};
  bool checkpoint_at_finish = true;
  int keep_checkpoints = 3;
  /// The first checkpoint at or after each multiple of this many steps stays for good; 0 for none.
  std::int64_t keep_every = 0;
  /// Called on a background thread of the one process that completes a checkpoint.
  std::function<void(const checkpoint_info&)> on_durable{};
};

namespace components {

/// The component that saves checkpoints, on a schedule and at every end that can be foreseen, and
/// restores from them.
STINT_INLINE component_list checkpointing(const checkpointing_options& setup);

}  // namespace components
}  // namespace stint

#ifndef STINT_SEPARATE_COMPILATION
#include <stint/elastic/checkpointing.ipp>
#endif
