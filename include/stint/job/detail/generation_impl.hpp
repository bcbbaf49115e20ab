#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include <stint/comm/collectives.hpp>
#include <stint/comm/communicator.hpp>
#include <stint/core/config.hpp>
#include <stint/core/state.hpp>
#include <stint/elastic/detail/checks/step_calls.hpp>
#include <stint/elastic/detail/recovery/relay.hpp>
#include <stint/elastic/foreign_traffic.hpp>
#include <stint/elastic/restored.hpp>
#include <stint/elastic/step_report.hpp>
#include <stint/job/options.hpp>
#include <stint/topology/binding.hpp>

// All of `generation` that does not depend on the communicator's type.
namespace stint::detail {

class drain_policy;
class corruption_detector;
struct save_failure;
struct services;
class state_watch;
class command_executor;
class step_clock;
struct step_vote;
struct generation_view;
class user_events;
class watchdog;
enum class round_kind : std::uint8_t;

/// One generation, as its member's training thread sees it. Destroying it ends the generation.
class generation_impl {
 public:
  STINT_INLINE generation_impl(std::shared_ptr<services> job, const generation_view& place);
  generation_impl(const generation_impl&) = delete;
  generation_impl& operator=(const generation_impl&) = delete;
  STINT_INLINE ~generation_impl();

  const mesh& ranks() const { return mesh_; }
  std::int64_t number() const { return number_; }
  STINT_INLINE bool is_coordinator() const;
  STINT_INLINE std::int64_t step() const;
  STINT_INLINE bool steps_remain(std::int64_t total);
  STINT_INLINE bootstrap rendezvous();
  STINT_INLINE const topology::host& machine() const;
  /// Collective.
  STINT_INLINE vote_set agree(const std::string& answer);

  STINT_INLINE registration watch(foreign_traffic traffic);
  /// One of the user's, which has a line in the ledger.
  STINT_INLINE registration timed_section(const std::string& name, seconds limit);
  /// Gives what must see the calls on that group, which is the world if the name is empty.
  STINT_INLINE std::function<void(const call&)> audit(const std::string& axis);
  /// `probe` names a group that has a call under way. It is called on another thread.
  STINT_INLINE void probe_with(std::function<std::optional<std::string>()> probe);

  /// Comes first in `commit` and `finish`, and calls `wait` under the hang timeout.
  STINT_INLINE void close_step(const char* with, const std::function<void()>& wait);

  STINT_INLINE void throw_if_ended() const;
  /// These two stop all traffic, and tell the other members unless the generation has ended.
  STINT_INLINE void abandon(const std::string& cause);
  STINT_INLINE void leave();
  /// Then this waits until neither foreign traffic nor a snapshot uses the user's memory.
  STINT_INLINE void settle();
  /// And this for a stream, unless the device is stuck.
  STINT_INLINE void drain(const std::function<void()>& wait);
  STINT_INLINE void give_up(const std::string& cause);
  /// Takes the place of a `regroup` if the processes are to restart.
  STINT_INLINE void restart_if_asked(const std::string& cause);

  STINT_INLINE restored_from restore(state_contents& whole, const std::function<void()>& initialise,
                                     const direct_fetch& between_devices);
  /// Whether `update` ran.
  STINT_INLINE bool commit(const std::function<void()>& update, const step_report& report,
                           std::optional<seconds> in_collectives);
  /// For what every member knows.
  STINT_INLINE void record(event news);
  STINT_INLINE void record_for_user(event news);
  step_calls& calls_of_step() const { return *calls_; }
  STINT_INLINE void finish();
  STINT_INLINE void save_before_unwinding() noexcept;

  STINT_INLINE void cross_check(const_view result);
  STINT_INLINE bool blame_non_finite(position share,
                                     const std::function<bool(position)>& is_finite);

  STINT_INLINE bool is_stopping() const;
  STINT_INLINE bool is_preempted() const;
  STINT_INLINE std::vector<std::int64_t> checkpoint_steps();
  /// Throws `regroup`, or gives the refusal.
  STINT_INLINE std::string roll_back(std::int64_t step, flat_range skip);

 private:
  STINT_INLINE state_contents& restored() const;
  STINT_INLINE registration section(const std::string& name, seconds limit);
  STINT_INLINE void record_restore(restored_from source, seconds took);
  STINT_INLINE vote_set vote_on_step(const step_report& report,
                                     std::optional<seconds> in_collectives);
  STINT_INLINE histograms counts_for(const step_report& report,
                                     std::optional<seconds> in_collectives);
  STINT_INLINE void save_as(const step_vote& agreed);
  STINT_INLINE void see_off_leavers(bool has_snapshot);
  STINT_INLINE vote_set vote(round_kind kind, vote_set answer);
  STINT_INLINE void check_for_mismatch(const std::string& recorded_calls);
  STINT_INLINE void await_replacements(bool has_part);
  STINT_INLINE void await_copies() noexcept;
  STINT_INLINE void record_step(const step_report& report, const vote_set& votes,
                                const step_vote& agreed);
  STINT_INLINE void require_applied_steps(bool is_skipped);
  STINT_INLINE void require_shared_checkpoints();
  STINT_INLINE void require_no_lost_checkpoints();
  STINT_INLINE bool writers_become_idle();
  STINT_INLINE void begin_last_save(bool is_writer_busy);
  STINT_INLINE void await_last_save() const;
  STINT_INLINE void save_before_giving_up();
  STINT_INLINE void save_durably(bool is_needed);
  STINT_INLINE std::optional<save_failure> try_to_save(bool is_needed);
  STINT_INLINE bool prepares_to_save() const;
  STINT_INLINE void conclude_dump();

  std::shared_ptr<services> job_;
  std::shared_ptr<const generation_view> place_;
  std::int64_t number_;
  mesh mesh_;
  instant seated_ = clock::now();
  std::unique_ptr<command_executor> steering_;
  std::unique_ptr<drain_policy> departures_;
  std::unique_ptr<corruption_detector> integrity_;
  std::unique_ptr<step_clock> clock_;
  std::unique_ptr<user_events> user_events_;
  std::unique_ptr<state_watch> state_watch_;  ///< From the restore on.
  std::shared_ptr<step_calls> calls_ = std::make_shared<step_calls>();
  std::atomic<std::int64_t> committed_ = -1;  ///< For dumps. Negative until the state is restored.
  std::unique_ptr<watchdog> watchdog_;
  state_contents* state_ = nullptr;
  bool is_anything_split_ = false;
  std::int64_t steps_made_ = 0;
  std::int64_t last_step_ = -1;  ///< As the loop has last said.
  bool has_epochs_ = false;
  bool was_abandoned_ = false;
  bool is_durable_ = false;  ///< The state is that of a checkpoint that was loaded.
  std::int64_t saved_step_ = -1;
  seconds blocked_{};  ///< By checkpoints, since the last step was logged.
};

}  // namespace stint::detail

#ifndef STINT_SEPARATE_COMPILATION
#include <stint/job/detail/commit.ipp>
#include <stint/job/detail/generation_impl.ipp>
#include <stint/job/detail/restore.ipp>
#include <stint/job/detail/saves.ipp>
#endif
