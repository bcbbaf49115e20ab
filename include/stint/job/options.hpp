#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include <stint/checkpoint/changes.hpp>
#include <stint/checkpoint/info.hpp>
#include <stint/core/config.hpp>
#include <stint/core/environment.hpp>
#include <stint/core/event.hpp>
#include <stint/elastic/rules.hpp>
#include <stint/health/options.hpp>
#include <stint/store/store.hpp>
#include <stint/topology/cluster.hpp>

namespace stint {

/// `docs/configuration.md` lists the variable behind each field.
struct options : detail::membership_rules {
  /// Holds the generation records, the event log and the checkpoints: a path, or the URL of one of
  /// the `stores`.
  std::string run_dir{};
  /// Takes the place of `run_dir`.
  std::optional<any_store> run_store{};
  /// Another directory or URL for the folder `checkpoints`.
  std::string checkpoint_dir{};
  /// Puts a cache or encryption around the checkpoints' store, as `store_wrappers` does.
  std::function<any_store(any_store)> wrap_checkpoints{};
  /// Another directory for the generation records, or the URL of one of the `stores`.
  std::string rendezvous{};
  /// Opens the stores that are not directories, by the scheme of their URLs.
  store_openers stores{};
  /// Without one, the secret is made and kept beside the generation records.
  std::string secret_file{};

  /// Lets the backend derive its communicator from the last generation's, where that is safe.
  /// On NCCL that saves little, and the last one is then freed only afterwards.
  bool resize_communicators = false;
  /// The same, and also by growing it, which `docs/gpu.md` warns about.
  bool grow_communicators = false;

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
  allowed_changes allow{};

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

  /// The name that this process goes by. Empty means the scheduler's, or the machine's.
  std::string host{};
  /// The physical machine, for quarantine. Empty means the `host`.
  std::string node{};
  /// The address or host name to listen on.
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

  /// Takes SIGTERM and SIGUSR1, and without `stint run` also SIGINT and SIGHUP, as notices of
  /// preemption, unless the application handles or ignores them. `from_environment` turns it on.
  bool handle_signals = false;
  /// When the scheduler ends the job, in Unix seconds; 0 for never.
  double end_time = 0;
  /// How long before that, and before its last step, the job stops to save.
  seconds stop_margin{120};
  health_options health{};

  /// Of one rank, in FLOP/s. Needed for MFU.
  double peak_flops = 0;
  /// Lets dumps take stacks, for which they install a handler of SIGRTMAX-3 if it has none.
  bool dump_stacks = true;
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
