#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>

#include <stint/elastic/detail/membership/messages.hpp>
#include <stint/elastic/step_vote.hpp>

namespace stint::detail {

class generation_state;

/// What the rest of a job asks of the checkpointing component.
class checkpoint_tier {
 public:
  virtual ~checkpoint_tier() = default;

  /// Whether the step under way will be followed by a pass of this tier's over the state.
  virtual bool copies_after_step(const generation_state& gen) const = 0;
  virtual bool saves_at_finish() const = 0;
  /// Of the last save that this process took part in.
  virtual version newest_save() const = 0;
  /// Whether retention may have deleted a checkpoint up to that step, if `kept` are left.
  virtual bool may_have_deleted(std::int64_t step, std::size_t kept) const = 0;
  /// From now on, retention also leaves the newest checkpoint that is not beyond that step.
  virtual void keep_one_through(std::int64_t step) = 0;
  /// Waits for this rank's writes. Throws `storage_error` if they take too long.
  virtual void await_writes() = 0;
  /// Adds the `late_changes` after the last commit to its checkpoint, if one has been begun.
  virtual void save_late_changes(const generation_state& gen) = 0;

  // The ends that a job can foresee. Each saves the last committed step.

  /// Collective, at the end of each commit. It begins a save if the loop is about to end.
  virtual void save_if_last(generation_state& gen, const step_vote& vote) = 0;
  /// Collective. It returns once the checkpoint exists, and waits for a store that is down.
  virtual void save_durably(generation_state& gen) = 0;
  /// Collective. One try, for a job that is making no progress and may soon be ended by anybody.
  virtual void save_before_giving_up(generation_state& gen) = 0;
  /// This rank's part, for an exception of the program's. `ends_job` if no process is replaced
  /// after it.
  virtual void save_before_unwinding(generation_state& gen, bool ends_job) = 0;
  /// What this process has, while the job has too few ranks for a generation.
  virtual void save_without_generation(const save_request& request) = 0;
  /// The same, for survivors that cannot regroup because the run's records are gone.
  virtual void save_without_records() = 0;
};

/// What the rest of a job asks of the snapshots component.
class snapshot_tier {
 public:
  virtual ~snapshot_tier() = default;

  /// Whether this generation takes snapshots.
  virtual bool is_on() const = 0;
  /// Whether this host has any of the run's.
  virtual bool holds_any() const = 0;
  /// Waits until the last snapshot and its replica are complete.
  virtual void await_secured() = 0;
  /// The `hash_of` a chunk of a tensor, as the last snapshot has copied it. Nothing unless that is
  /// of this version, and has got so far. Any thread may call.
  virtual std::optional<std::uint64_t> checksum_of(version at,
                                                   std::span<const std::byte> chunk) = 0;
  /// Collective. Takes a snapshot of the last step, with a replica.
  virtual void take_now(generation_state& gen) = 0;
  /// Writes the snapshots in this process's care as parts of checkpoints, if they are newer.
  virtual void write_to_store(version newest_checkpoint) = 0;
  /// The job is over.
  virtual void discard() = 0;
};

/// The one place where checkpoints, snapshots and departures bear on each other. A tier is null if
/// its component is left out.
struct save_policy {
  // Flags of the commit vote.
  static constexpr const char* save_is_due = "stint: a save is due";
  static constexpr const char* writer_is_busy = "stint: a save is under way";
  static constexpr const char* write_has_failed = "stint: the last save has failed";
  /// Ranks may leave after this step, so its snapshot needs a replica.
  static constexpr const char* may_depart = "stint: ranks may leave";

  checkpoint_tier* checkpoints = nullptr;
  snapshot_tier* snapshots = nullptr;

  bool takes_snapshots() const { return snapshots != nullptr && snapshots->is_on(); }

  /// A save is skipped rather than make the loop wait for the one before.
  static bool begins_save(const step_vote& vote) {
    return (vote.is_raised(save_is_due) || vote.is_raised(step_vote::save)) &&
           !vote.is_raised(writer_is_busy);
  }

  /// A snapshot is skipped in the same way, and then no rank may come or go after that step.
  static bool takes_snapshot(const step_vote& vote) { return !vote.raw().busy; }

  /// Two passes over the state's memory behind one step would hold up the next, so a snapshot gives
  /// way to a save.
  bool defers_snapshot(const generation_state& gen) const {
    return checkpoints != nullptr && checkpoints->copies_after_step(gen);
  }

  void await_snapshot() const {
    if (snapshots != nullptr) snapshots->await_secured();
  }

  struct departure {
    std::size_t hosts = 0;
    bool does_any_stay = false;
    bool is_state_replicated = false;  ///< So that whoever stays can heal the others.
  };

  /// Collective. Makes the step that `vote` was about outlast the ranks that are leaving. False
  /// if the job has no tier that can.
  bool prepare_for(const departure& leaving, generation_state& gen, const step_vote& vote) const {
    if (takes_snapshots() && !takes_snapshot(vote)) snapshots->take_now(gen);
    await_snapshot();
    // A snapshot's replica is safe only from the loss of one host.
    const bool has_replicas = snapshots != nullptr && leaving.hosts == 1;
    const bool is_safe = leaving.does_any_stay && (leaving.is_state_replicated || has_replicas);
    if (!is_safe && checkpoints != nullptr) checkpoints->save_durably(gen);
    return is_safe || checkpoints != nullptr;
  }
};

}  // namespace stint::detail
