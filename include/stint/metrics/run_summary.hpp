#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

namespace stint {

/// The seconds that one change of membership took.
struct recovery_time {
  std::int64_t generation = 0;
  double detection = 0;  ///< From the last step until the failed ranks were known.
  double regrouping = 0;
  double restore = 0;
  bool follows_fault = false;

  double total() const { return detection + regrouping + restore; }
};

/// Where a run's time went. The job is taken to own its wanted ranks from the start of its first
/// process to its last event.
struct run_summary {
  /// A stretch of one generation that went to `training`, or to one cause of badput.
  struct period {
    std::string cause;
    std::int64_t generation = 0;
    double begin = 0;  ///< In Unix seconds.
    double end = 0;
  };

  /// The seconds of a mean step on a mean rank.
  struct step_split {
    double compute = 0;
    double communication = 0;  ///< As far as it is exposed, with the vote.
    double waiting = 0;        ///< For the slowest rank.
  };

  // In rank-seconds.
  double allocated = 0;
  double productive = 0;  ///< On steps that are part of the final state.
  std::map<std::string, double> badput{};
  double idle_spares = 0;  ///< They are no part of `allocated`.

  /// Over the productive steps; nothing unless they gave their FLOPs and the job its peak.
  std::optional<double> mfu{};
  std::optional<step_split> mean_step{};

  double wall_seconds = 0;
  std::int64_t steps = 0;
  std::int64_t repeated_steps = 0;
  std::int64_t generations = 0;
  std::int64_t faults = 0;
  std::int64_t checkpoints = 0;
  std::int64_t missed_saves = 0;  ///< Saves that were due while an earlier was late or lost.
  std::int64_t worst_lag = 0;     ///< The most steps that the newest checkpoint was then behind.
  std::vector<recovery_time> recoveries{};
  std::vector<period> timeline{};

  /// By group, the seconds of a mean step for which a mean rank's compute has waited for it.
  std::map<std::string, double> exposed{};
  /// The share of a pipeline's passes for which a mean rank has been idle.
  std::optional<double> bubble{};

  double goodput() const { return allocated > 0 ? productive / allocated : 0; }
  double goodput_with_spares() const {
    return allocated > 0 ? productive / (allocated + idle_spares) : 0;
  }
};

}  // namespace stint
