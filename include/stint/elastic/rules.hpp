#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <vector>

#include <stint/comm/communicator.hpp>
#include <stint/core/fingerprint.hpp>
#include <stint/core/mesh.hpp>
#include <stint/core/time.hpp>

namespace stint {

enum class rank_order : std::uint8_t { topology, hostname };

namespace detail {

/// The part of `options` that says who may form a generation, and how long anybody waits.
struct membership_rules {
  /// The number of working ranks wanted. Further processes wait as spares.
  int ranks = 1;
  /// The fewest to go on with.
  int min_ranks = 1;
  /// The further processes that are being started. A job waits a little for them at its start, so
  /// that it can choose where its spares are.
  int spares = 0;

  /// Outermost first.
  std::vector<axis> axes{{"data"}};
  /// Further meshes over the same ranks, as experts need. The world's size must suit all of them.
  /// They may share axes, and must share "pipeline".
  std::vector<std::vector<axis>> overlays{};
  /// Settings by a group's name: "world", an axis, or axes in their order, as in "data+context".
  std::map<std::string, group_settings> groups{};
  rank_order placement = rank_order::topology;
  /// The outermost axis whose groups must each lie in one NVLink domain, or "none". Empty means the
  /// inner axes, as far as they fit; `docs/topology/placement.md` has the rule.
  std::string confine{};
  /// Rules out world sizes that the meshes would allow. Any thread may call it.
  std::function<bool(int ranks)> legal_size{};
  /// For a framework that cannot unwind. A change of membership then never throws `regroup`: all
  /// processes exit, and their replacements go on from the snapshots.
  bool restart_processes = false;

  /// Silence for this long means that a process is frozen or cut off.
  seconds heartbeat_timeout{10};
  /// The longest that a live rank may go without a collective or a commit, outside a declared
  /// section.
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

  /// The rate that healing is taken to reach, which decides whether it is worth overlapping with a
  /// step. 0 means 160 between GPUs or within one host, and otherwise 16.
  double healing_gbit_per_s = 0;
};

}  // namespace detail
}  // namespace stint
