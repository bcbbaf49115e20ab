#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include <stint/checkpoint/info.hpp>
#include <stint/core/event.hpp>
#include <stint/core/fingerprint.hpp>
#include <stint/core/time.hpp>

namespace stint {

/// How a `checkpointer` keeps, reports and accepts checkpoints.
struct checkpointer_options {
  /// How many intact checkpoints stay. At least 2, so that a damaged one has a predecessor.
  int keep = 3;
  /// How long `save` and `flush` wait for a write.
  seconds timeout{600};
  event_sink on_event{};
  /// Recorded in each manifest. Unless it is empty, `restore` refuses a checkpoint with another.
  stint::fingerprint fingerprint{};
  /// The first checkpoint at or after each multiple of this many steps stays for good; 0 for none.
  std::int64_t keep_every = 0;
  /// Called on the writing thread of the one rank that completes a checkpoint, before retention.
  std::function<void(const checkpoint_info&)> on_durable{};
  /// Patterns for what `restore` lets differ, of the fingerprint and of the data's order.
  std::vector<std::string> allow_change{};
};

}  // namespace stint
