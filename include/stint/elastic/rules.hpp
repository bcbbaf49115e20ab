#pragma once

#include <stint/core/fingerprint.hpp>
#include <stint/core/time.hpp>

namespace stint {

/// Who may form a generation, and how long anybody waits.
struct membership_rules {
  /// The number of working ranks wanted. Further processes wait as spares.
  int ranks = 1;
  /// The fewest to go on with.
  int min_ranks = 1;

  /// Silence for this long means that a process is frozen or cut off.
  seconds heartbeat_timeout{10};
  /// The longest wait for a live rank, in a collective or a vote.
  seconds hang_timeout{600};
  /// How long an abort may take before the process counts as lost. NCCL's waits for the GPU, so
  /// this must exceed the longest work that can be queued there.
  seconds abort_timeout{60};
  /// How long a job without survivors waits for all its ranks before it starts with fewer.
  seconds join_timeout{60};
  /// How long a process tries to get into a generation before it gives up.
  seconds regroup_timeout{1800};

  /// The most children that a member has in the control tree.
  int fan_out = 64;

  /// What makes this run the one that it is: the seed, the data, the model. Checkpoints record it,
  /// and a process that differs is refused.
  stint::fingerprint fingerprint{};
  /// What ranks must share while they train together, but a later launch may change: the number of
  /// steps, the batch size.
  stint::fingerprint live_fingerprint{};
};

}  // namespace stint
