#pragma once

#include <functional>
#include <string>

#include <stint/checkpoint/changes.hpp>
#include <stint/control/preemption_options.hpp>
#include <stint/core/config.hpp>
#include <stint/core/environment.hpp>
#include <stint/core/event.hpp>
#include <stint/elastic/checkpointing.hpp>
#include <stint/elastic/metrics.hpp>
#include <stint/elastic/rules.hpp>
#include <stint/elastic/snapshots.hpp>
#include <stint/elastic/store_options.hpp>
#include <stint/elastic/watchdog.hpp>
#include <stint/health/options.hpp>
#include <stint/topology/cluster.hpp>

namespace stint {

/// All settings of a job: its own, and through its bases those of the standard components.
/// `docs/configuration.md` lists the variable behind each field.
struct options : detail::membership_rules,
                 store_options,
                 checkpointing_options,
                 snapshot_options,
                 watchdog_options,
                 metrics_options,
                 preemption_options {
  /// Lets the backend derive its communicator from the last generation's, where that is safe.
  /// On NCCL that saves little, and the last one is then freed only afterwards.
  bool resize_communicators = false;
  /// The same, and also by growing it, which `docs/gpu.md` warns about.
  bool grow_communicators = false;
  /// Lets the backend keep the mesh's groups whose ranks and calls a regrouping has not disturbed.
  bool keep_groups = true;

  allowed_changes allow{};
  health_options health{};

  /// The name that this process goes by. Empty means the scheduler's, or the machine's.
  std::string host{};
  /// The physical machine, for quarantine. Empty means the `host`.
  std::string node{};
  /// Where to listen: an address, a host's or an interface's name, or `auto` for an address that
  /// other hosts can reach.
  std::string address = "127.0.0.1";
  /// Chooses the device.
  int local_rank = 0;
  /// The job's processes on this host, or 0 if that is unknown.
  int local_size = 0;
  /// Where this host stands, as far as neither its driver nor its variables say.
  topology::location location{};
  /// Keeps the process on the CPUs and the memory near its GPU, within those that it was given.
  bool bind = true;
  /// Exports the NCCL variables that the host calls for and the user has not set. No other thread
  /// may use the environment while the job is constructed.
  bool tune_nccl = true;
  /// Tells a late replacement of a finished job from a new launch that continues it.
  std::string launch_id{};

  /// Called once, after the checks of the hardware and before this process asks for a rank, with
  /// rank 0's mesh at the wanted size. Compile and allocate here, while the others still train.
  std::function<void(const mesh& wanted)> warm_up{};

  /// Print faults, regroupings and damage to standard error.
  bool notices = false;
  /// Sees the events that this process logs.
  event_sink on_event{};
  /// Called once, on any thread, for what this process cannot cure: a sticky CUDA error, an abort
  /// that does not return, a training thread that hangs, or `restart_processes`. The default exits
  /// with `exit_status::replace_me`. If it returns, the job's calls throw `fatal_error`. It must
  /// still see that the process ends: freeing memory on a stuck GPU blocks for ever.
  std::function<void(const std::string& cause)> on_fatal{};

  STINT_INLINE static options from_environment(
      const environment& variables = environment::of_process());

  /// Throws `config_error` for values that cannot work. `job` calls it.
  STINT_INLINE void validate() const;
};

}  // namespace stint

#ifndef STINT_SEPARATE_COMPILATION
#include <stint/job/options.ipp>
#endif
