#pragma once

#include <string>

#include <stint/core/time.hpp>

namespace stint {

/// The part of `options` that says how a job learns that it has to give its machines back.
struct preemption_options {
  /// Takes SIGTERM, SIGUSR1 and SIGUSR2, and without `stint run` also SIGINT and SIGHUP, as notices
  /// of preemption, unless the application handles or ignores them. `from_environment` turns it on.
  bool handle_signals = false;
  /// When the scheduler ends the job, in Unix seconds; 0 for never.
  double end_time = 0;
  /// The id of the Slurm job whose time limit that is, so that a change of the limit is followed.
  std::string slurm_job{};
  /// How long before that, and before its last step, the job stops to save.
  seconds stop_margin{120};
};

}  // namespace stint
