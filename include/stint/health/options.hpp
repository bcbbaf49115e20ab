#pragma once

#include <cstdint>
#include <functional>
#include <string>

#include <stint/core/time.hpp>
#include <stint/health/finding.hpp>

namespace stint {

enum class check_depth : std::uint8_t {
  none,
  quick,  ///< Arithmetic, memory, and the state of GPUs and ports.
  full,   ///< Also the kernel's log, a verbs write, DCGM and storage, and all at larger sizes.
};

struct check_options {
  check_depth depth = check_depth::quick;
  /// What a healthy host has at least, as in `gpus=4,nvlinks=18`. `docs/health.md` has the names.
  std::string expect{};
  /// The device, or a file that gets the kernel's messages.
  std::string kernel_log = "/dev/kmsg";
  std::string infiniband_sysfs = "/sys/class/infiniband";
};

struct health_options {
  /// What a process must pass before it joins.
  check_options checks{};
  /// Between two looks at the kernel's log and the hardware's counters; 0 for none.
  seconds monitor_interval{5};
  /// A rank whose own work keeps taking this many times as long as its peers' is named; 0 for
  /// never.
  double straggler_factor = 1.2;
  /// Replicas compare their state at each checkpoint,
  bool compare_replicas = true;
  /// and also at multiples of this many steps, unless it is 0.
  std::int64_t compare_every = 0;

  /// Called in the process that the finding is about, on any thread.
  std::function<remedy(const finding&)> policy = default_policy;
  /// Findings put at most this many nodes in quarantine in a day. Negative means a tenth of the
  /// job's hosts, and at least 2.
  int max_quarantined = -1;
  /// A shell command for each node that a finding puts in quarantine, such as `stint drain`. It
  /// gets `STINT_SICK_HOST`, `STINT_SICK_NODE` and `STINT_SICK_REASON`.
  std::string on_quarantine{};
  /// How long an NVLink fabric may take to recover from a fault, before it counts as broken.
  seconds fabric_timeout{600};
  /// A path between hosts that is this many times slower than others is avoided; 0 for never. A
  /// dead one always is.
  double slow_link_factor = 3;
  /// How long a bad link is avoided before it is tried again.
  seconds link_retry{3600};

  /// The share of a step that checksums of tensors without a replica may cost. 0 takes none, and 1
  /// checks everything in every step.
  double checksum_budget = 0.002;
  /// A step with a spike in its loss or its metrics is computed again before it is applied.
  bool replay_spikes = true;
};

}  // namespace stint
