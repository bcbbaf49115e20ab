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

/// Consecutive steps that were slower than the run's best sustained pace for the same work.
struct slowdown {
  std::string cause{};  ///< `rank`, `link`, `data` or `job`.
  /// For the cause `rank`: whom the others have waited for, as far as the log tells.
  std::optional<std::int64_t> rank{};
  std::string host{};
  std::int64_t generation = 0;
  std::int64_t first_step = 0;
  std::int64_t last_step = 0;
  double begin = 0;  ///< In Unix seconds.
  double end = 0;
  double steps = 0;          ///< Those that were timed.
  double ideal_seconds = 0;  ///< What they would have taken at the best pace.
  double lost_seconds = 0;   ///< What they took beyond that.
  double lost = 0;           ///< The same in rank-seconds.

  bool operator==(const slowdown&) const = default;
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
  double productive = 0;  ///< The ideal time of the steps that are part of the final state.
  std::map<std::string, double> badput{};
  double idle_spares = 0;  ///< They are no part of `allocated`.

  /// Over the productive time; nothing unless they gave their FLOPs and the job its peak.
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

  /// The badput `slow_steps` by its cause: `rank`, `link`, `data` or `job`.
  std::map<std::string, double> slow_steps{};
  /// The latest and the costliest, up to 32, that have each lost a second and three steps' time.
  std::vector<slowdown> slowdowns{};

  double goodput() const { return allocated > 0 ? productive / allocated : 0; }
  double goodput_with_spares() const {
    return allocated > 0 ? productive / (allocated + idle_spares) : 0;
  }
};

}  // namespace stint
