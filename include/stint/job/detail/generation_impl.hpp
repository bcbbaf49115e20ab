#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include <stint/comm/communicator.hpp>
#include <stint/core/config.hpp>
#include <stint/core/state.hpp>
#include <stint/elastic/communicating.hpp>
#include <stint/elastic/component.hpp>
#include <stint/elastic/detail/groups/group_hooks.hpp>
#include <stint/elastic/detail/groups/wait_timer.hpp>
#include <stint/elastic/detail/recovery/relay.hpp>
#include <stint/elastic/foreign_traffic.hpp>
#include <stint/topology/cluster.hpp>

namespace stint::detail {

class generation_state;
struct generation_view;
struct job_member;
class state_watch;

/// All of `generation` that does not depend on the communicator's type. It gives a generation's
/// calls their order, and leaves the features to the components. Destroying it ends the generation.
class generation_impl {
 public:
  STINT_INLINE generation_impl(std::shared_ptr<job_member> member, const generation_view& view);
  generation_impl(const generation_impl&) = delete;
  generation_impl& operator=(const generation_impl&) = delete;
  STINT_INLINE ~generation_impl();

  STINT_INLINE generation_context& context() const;
  STINT_INLINE const topology::host& machine() const;
  STINT_INLINE bool is_stopping() const;
  STINT_INLINE bool is_preempted() const;

  // Connecting.
  STINT_INLINE bootstrap rendezvous();
  /// Logs an event of the library's that all ranks know of.
  STINT_INLINE void announce(event news);
  group_hooks groups() const { return {gen_.get(), calls_}; }
  STINT_INLINE registration watch(foreign_traffic traffic);

  // Training.
  STINT_INLINE restored_from restore(state_contents& whole, const std::function<void()>& initialise,
                                     const direct_fetch& between_devices);
  STINT_INLINE bool steps_remain(std::int64_t total);
  STINT_INLINE void throw_if_over() const;
  STINT_INLINE position batch_share(const std::string& axis);
  step_calls& calls_of_step() const { return *calls_; }
  /// Comes first in `commit` and `finish`, and calls `wait` under the hang timeout.
  STINT_INLINE void close_step(const char* with, const std::function<void()>& wait);
  /// Whether `update` ran. An `early` one, if any, runs before the vote, followed by `wait`.
  STINT_INLINE bool commit(const communicating* early, const std::function<void()>& wait,
                           const std::function<void()>& update, const step_report& report,
                           const std::optional<stream_times>& times);
  STINT_INLINE bool begin_commit(const step_report& report,
                                 const std::optional<stream_times>& times);
  STINT_INLINE void end_commit(const step_report& report);
  /// Call in a `catch` around `commit`, once the communicators have settled.
  STINT_INLINE void undo_commit(const std::function<void()>& synchronize);
  STINT_INLINE void finish();
  STINT_INLINE void throw_if_preempted() const;

  /// One of the user's, which has a line in the ledger.
  STINT_INLINE registration timed_section(const std::string& name, seconds limit);
  STINT_INLINE void cross_check(const_view result);
  STINT_INLINE bool blame_non_finite(position share,
                                     const std::function<bool(position)>& is_finite);
  STINT_INLINE std::vector<std::int64_t> checkpoint_steps();
  /// Throws `regroup`, or gives the refusal.
  STINT_INLINE std::string roll_back(std::int64_t step, flat_range skip);

  // Ending. The first two stop all traffic, and tell the others unless the generation has ended.
  STINT_INLINE void leave();
  /// Call in a `catch`. False if the exception is fatal, so that there is nothing to wait for.
  STINT_INLINE bool end_for_exception();
  /// Then this waits until neither foreign traffic nor a component uses the user's memory,
  STINT_INLINE void settle();
  /// and this for a stream, unless the device is stuck.
  STINT_INLINE void await_device(const std::function<void()>& wait);
  STINT_INLINE void save_before_unwinding(bool ends_job) noexcept;

 private:
  STINT_INLINE void abandon(const std::string& cause);
  /// Takes the place of a `regroup` if the processes are to restart.
  STINT_INLINE void restart_if_asked(const std::string& cause);
  /// Throws unless this is the process's newest generation, and has been restored.
  STINT_INLINE generation_state& current() const;
  /// The first half of a commit. Whether the step is to be applied.
  STINT_INLINE bool decide(const communicating* early, const std::function<void()>& wait,
                           const step_report& report, const std::optional<stream_times>& times);
  STINT_INLINE void complete_healing();
  STINT_INLINE void release_state() const noexcept;
  STINT_INLINE void run_hooks(const std::function<void(component&)>& hook);
  STINT_INLINE void until_regroup(const std::function<void()>& action);
  STINT_INLINE int share_progress();
  STINT_INLINE step_vote vote(round_kind kind, step_vote& mine);
  STINT_INLINE void log(event news, const step_vote& vote) const;

  std::shared_ptr<job_member> member_;
  std::unique_ptr<generation_state> gen_;
  std::unique_ptr<state_watch> state_watch_;  ///< From the restore on.
  std::shared_ptr<step_calls> calls_ = std::make_shared<step_calls>();
  /// This rank's vote and the verdict, from then until the update is complete.
  std::optional<std::pair<step_vote, step_vote>> decided_;
  bool has_epochs_ = false;
  bool was_abandoned_ = false;
  bool has_users_code_thrown_ = false;
};

}  // namespace stint::detail

#ifndef STINT_SEPARATE_COMPILATION
#include <stint/job/detail/generation_impl.ipp>
#include <stint/job/detail/step.ipp>
#endif
