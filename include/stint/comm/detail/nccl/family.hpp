#pragma once

#include <algorithm>
#include <atomic>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <stop_token>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include <stint/comm/communicator.hpp>
#include <stint/comm/detail/nccl/first_failure.hpp>
#include <stint/comm/detail/nccl/graph_hooks.hpp>
#include <stint/comm/detail/nccl/handle.hpp>
#include <stint/comm/detail/nccl/library.hpp>
#include <stint/core/detail/periodic_timer.hpp>

namespace stint::detail {

/// The NCCL communicators behind a `stint::nccl` and its splits, which fail and end together.
/// Freeing one waits for the kernels of all, so aborting them one after another can deadlock. They
/// may also share an abort flag, so aborting one alone can silently break the others.
///
/// The user's threads may be blocked on the GPU, so the family has two of its own: one polls the
/// GPU's progress, and the monitor polls NCCL and enforces the deadlines. At a failure the monitor
/// starts the aborts, which end the kernels at once and then take up to a second to free the
/// communicators. The next user's thread to wait releases the CUDA graphs, and blocks until the
/// family has quiesced: nothing uses the user's memory. Freeing goes on while the next family is
/// made.
class nccl_family {
 public:
  using handle = std::shared_ptr<nccl_handle>;

  /// A barrier reduces the first byte, and connecting sends the second and receives the third.
  static constexpr std::size_t scratch_bytes = 3;

  /// A `predecessor` has failed, and this family takes over what it has yet to free.
  nccl_family(const cuda& gpu, const bootstrap& setup, nccl_settings settings = {},
              nccl_family* predecessor = nullptr)
      : settings_{std::move(settings)},
        gpu_{gpu},
        timeout_{setup.timeout},
        abort_timeout_{setup.abort_timeout},
        on_failure_{setup.on_failure},
        on_fatal_{setup.on_fatal},
        scratch_{new std::shared_ptr{predecessor != nullptr ? *predecessor->scratch_
                                                            : gpu.allocate(scratch_bytes)}},
        reclaimer_{predecessor != nullptr
                       ? predecessor->reclaimer_
                       : std::make_shared<nccl_reclaimer>(gpu.ordinal(), abort_timeout_)},
        on_stop_{setup.stop, [this] { abort(); }} {
    if (predecessor != nullptr) predecessor->has_successor_ = true;
  }

  nccl_family(const nccl_family&) = delete;
  nccl_family& operator=(const nccl_family&) = delete;

  // NOLINTNEXTLINE(bugprone-exception-escape): only if memory runs out.
  ~nccl_family() {
    is_closing_ = true;
    abort();
    quiesce_if_failed();
    for (const auto& each : members()) discard(each);
    if (!has_successor_) await_monitor([&] { return reclaimer_->is_idle(); });
    // Left alone after a fatal failure, since freeing it would wait for a GPU that may be stuck.
    if (!failure_.is_fatal()) delete scratch_;
  }

  const cuda& gpu() const { return gpu_; }
  const nccl_settings& settings() const { return settings_; }
  /// Whether one member can be aborted while another lives on.
  bool can_abort_one() const { return !settings_.splits_share() && !settings_.crashes_at_abort(); }
  std::byte* scratch() const { return scratch_->get(); }
  graph_hooks& graphs() { return graphs_; }
  bool has_failed() const { return static_cast<bool>(failure_); }

  /// Takes ownership of a communicator. One that is added after a failure is aborted too.
  handle add_member(ncclComm_t comm) {
    const std::scoped_lock lock{nccl_mutex_};
    members_.push_back(std::make_shared<nccl_handle>());
    members_.back()->comm = comm;
    return members_.back();
  }

  /// Called when a member's `stint::nccl` is destroyed. The member stays until the family ends. If
  /// its calls still use buffers, the family is aborted now.
  void detach(nccl_handle& member) noexcept {
    member.may_be_parent = false;
    attempt([&] {
      if (!member.calls.refresh()) abort();
    });
    quiesce_if_failed();
  }

  /// Starts to free a member that shares nothing with the others, or has been finalized.
  void discard(const handle& member, nccl_reclaimer::free_function free_comm = ncclCommAbort) {
    const std::scoped_lock lock{nccl_mutex_};
    reclaim(member, free_comm);
    std::erase(members_, member);
  }

  /// Freeing a communicator can hold up launches until the GPU is idle, and so deadlock with a
  /// kernel that waits for them. Hence no kernel is launched before this returns.
  void await_discarded() {
    await_monitor([&] { return failure_ || reclaimer_->is_idle(); });
  }

  /// Unless the family has failed, runs `action`. What it throws fails the family.
  void attempt(const std::function<void()>& action) noexcept {
    if (failure_) return;
    if (const auto problem = exception_from(action)) fail(problem);
  }

  /// Like `attempt`, under the lock that keeps other threads out of NCCL.
  void with_lock(const std::function<void()>& action) noexcept {
    const std::scoped_lock lock{nccl_mutex_};
    attempt(action);
  }

  /// Starts a non-blocking NCCL call under that lock. NCCL continues it on a thread of its own.
  void begin_call(nccl_handle& member, const std::string& name,
                  const std::function<ncclResult_t()>& action) {
    attempt([&] { gpu_.make_current(); });
    with_lock([&] {
      member.in_call = true;
      check_nccl(action(), name);
    });
  }

  /// Polls until NCCL has accepted the call, whatever it returned: a split says `ncclSuccess` while
  /// it is still in progress. The lock is free between polls, since a call may wait for a peer.
  void end_call(nccl_handle& member, const std::string& name) {
    poll(name, [&] {
      auto state = ncclInProgress;
      with_lock([&] { check_nccl(state = state_of(member.comm), name); });
      if (state == ncclSuccess) member.in_call = false;
      return state == ncclSuccess;
    });
  }

  void call(nccl_handle& member, const std::string& name,
            const std::function<ncclResult_t()>& action) {
    begin_call(member, name, action);
    end_call(member, name);
  }

  /// Waits after a failure has cut a launch short. NCCL's thread may still make the launch, behind
  /// whatever the caller queues next, until the abort ends. Live graphs hold up the abort.
  void await_cancelled_launch() {
    await_monitor([&] { return quiesced_ || (aborts_started_ && graphs_.any()); });
  }

  /// Polls until `done`, a failure or the timeout.
  void poll(const std::string& name, const std::function<bool()>& done) noexcept {
    attempt([&] {
      for (const auto begun = clock::now(); !failure_ && !done();) {
        const auto waited = elapsed_since(begun);
        if (waited > timeout_) throw regroup{name + " timed out"};
        // A sleep overshoots by some 60 us, which matters only to a short wait.
        waited < seconds{3e-3} ? std::this_thread::yield()
                               : std::this_thread::sleep_for(seconds{1e-5});
      }
    });
  }

  /// Like `poll`, but it watches the whole family and throws its failure.
  void wait(const std::string& name, const std::function<bool()>& done) {
    poll(name, [&] {
      const bool finished = done();
      with_lock([&] { check_members(); });  // Afterwards, since an error may be why the work ended.
      return finished;
    });
    throw_if_failed();
  }

  /// Asks the GPU whether the calls of all members have finished.
  bool refresh() {
    bool finished = true;
    for (const auto& each : members()) finished = each->calls.refresh() && finished;
    return finished;
  }

  void throw_if_failed() {
    quiesce_if_failed();
    failure_.throw_if_set();
  }

  /// After a failure: releases the user's graphs, and blocks until the family has quiesced.
  // NOLINTNEXTLINE(bugprone-exception-escape): only if memory runs out.
  void quiesce_if_failed() noexcept {
    if (!failure_) return;
    const std::scoped_lock lock{quiesce_mutex_};
    if (await_monitor([&] { return aborts_started_.load(); })) graphs_.call_all();
    await_monitor([&] { return quiesced_.load(); });
  }

  void abort() noexcept { fail(std::make_exception_ptr(regroup{"the communicator was aborted"})); }

  /// After a failure: hands over the member's communicator if it can be shrunk or grown, or null.
  ncclComm_t release_as_parent(nccl_handle& member) {
    quiesce_if_failed();
    const std::scoped_lock lock{nccl_mutex_};
    const bool is_reusable = aborts_started_ && !failure_.is_fatal() && member.is_reusable();
    return is_reusable ? std::exchange(member.comm, nullptr) : nullptr;
  }

  /// After a failure: hands over the groups that it has not touched.
  std::vector<std::pair<ncclComm_t, group_history>> release_groups() {
    quiesce_if_failed();
    const std::scoped_lock lock{nccl_mutex_};
    std::vector<std::pair<ncclComm_t, group_history>> groups;
    for (const auto& each : members_) {
      if (!aborts_started_ || failure_.is_fatal() || each->comm == nullptr || !each->is_reusable())
        continue;
      if (auto history = std::exchange(each->history, std::nullopt))
        groups.emplace_back(std::exchange(each->comm, nullptr), std::move(*history));
    }
    return groups;
  }

 private:
  static constexpr seconds poll_interval{0.01};
  static constexpr seconds wait_interval{1e-4};
  static constexpr seconds launch_grace{0.1};

  std::vector<handle> members() {
    const std::scoped_lock lock{nccl_mutex_};
    return members_;
  }

  void fail(const std::exception_ptr& problem) noexcept {
    failure_.set(problem);
    monitor_.wake();
  }

  /// Waits for something that the monitor has a deadline on. False if that deadline has passed.
  bool await_monitor(const std::function<bool()>& done) const {
    while (!failure_.is_fatal() && !done()) std::this_thread::sleep_for(wait_interval);
    return !failure_.is_fatal();
  }

  /// Throws any member's asynchronous error or timeout.
  void check_members() const {
    for (const auto& each : members_) {
      check_nccl(state_of(each->comm), "NCCL");
      if (const auto late = each->calls.older_than(timeout_)) throw regroup{*late + " timed out"};
    }
  }

  /// The interval between polls, for both threads.
  seconds next_poll() const {
    return failure_ && !quiesced_ && !failure_.is_fatal() ? poll_interval / 20 : poll_interval;
  }

  seconds poll_gpu() try {
    if (!quiesced_ && !failure_.is_fatal()) refresh();
    return next_poll();
  } catch (...) {
    fail(std::current_exception());
    return poll_interval;
  }

  /// One poll of the monitor. It makes no CUDA call and only tries the lock, so it cannot block.
  seconds monitor() {
    if (!failed_at_ && failure_) {
      failed_at_ = clock::now();
      if (on_failure_ && !is_closing_) on_failure_(failure_.cause());
    }
    if (const std::unique_lock lock{nccl_mutex_, std::try_to_lock}; lock) {
      attempt([&] { check_members(); });
      if (failed_at_ && (aborts_started_ || !awaits_launch())) start_aborts();
    }
    if (!failure_.is_fatal() && is_stuck()) fail_fatally();
    if (failure_.is_fatal() && failed_at_ && on_fatal_) {
      std::exchange(on_fatal_, nullptr)(failure_.cause());
    }
    return next_poll();
  }

  /// A launch that NCCL's thread is about to make gets a moment to end before the abort.
  bool awaits_launch() const {
    return elapsed_since(*failed_at_) < std::min(launch_grace, abort_timeout_ / 4) &&
           std::ranges::any_of(
               members_,
               [](const handle& each) {
                 return each->launching && state_of(each->comm) == ncclInProgress;
               });
  }

  void start_aborts() {
    bool is_any_left = false;
    for (const auto& each : members_) {
      if (each->awaits_abort_of_group()) {
        is_any_left = true;
      } else if (graphs_.any() || !each->is_reusable()) {
        reclaim(each, ncclCommAbort);
      }
    }
    aborts_started_ = true;
    if (is_any_left) return;
    quiesced_ = quiesced_ || (settings_.crashes_at_abort()
                                  ? std::ranges::none_of(members_, &nccl_handle::has_pending_calls)
                                  : reclaimer_->is_idle() ||
                                        std::ranges::all_of(members_, &nccl_handle::is_idle));
  }

  void reclaim(const handle& member, nccl_reclaimer::free_function free_comm) {
    member->may_be_parent = false;
    member->history.reset();
    if (member->comm == nullptr) return;
    const bool would_crash = free_comm == ncclCommAbort && settings_.crashes_at_abort();
    would_crash ? reclaimer_->leak(member) : reclaimer_->start(member, free_comm);
  }

  bool is_stuck() {
    if (has_successor_) return false;
    if (failed_at_ && !aborts_started_) return elapsed_since(*failed_at_) > abort_timeout_;
    // While graphs live an abort cannot end, and releasing them is up to the user's thread.
    if (aborts_started_ && graphs_.any()) reclaimer_->extend_deadline();
    return ((aborts_started_ && !quiesced_) || !reclaimer_->is_idle()) &&
           reclaimer_->is_past_deadline();
  }

  void fail_fatally() {
    std::string cause = "an NCCL abort did not return";
    if (graphs_.ever()) cause += "; did on_release destroy every graph?";
    if (settings_.crashes_at_abort()) cause = "a collective hangs, and " + settings_.abort_hazard();
    fail(std::make_exception_ptr(fatal_error{cause}));
  }

  nccl_settings settings_;
  cuda gpu_;
  seconds timeout_;
  seconds abort_timeout_;
  std::function<void(const std::string&)> on_failure_;
  std::function<void(const std::string&)> on_fatal_;
  std::shared_ptr<std::byte>* scratch_;
  std::shared_ptr<nccl_reclaimer> reclaimer_;

  std::recursive_mutex nccl_mutex_;
  std::vector<handle> members_;
  graph_hooks graphs_;

  first_failure failure_;
  std::optional<instant> failed_at_;  ///< When the monitor learnt of the failure.
  std::atomic<bool> aborts_started_ = false;
  std::atomic<bool> quiesced_ = false;
  std::recursive_mutex quiesce_mutex_;  ///< A hook may destroy a communicator.
  std::atomic<bool> is_closing_ = false;
  std::atomic<bool> has_successor_ = false;

  periodic_timer monitor_{"stint-nccl", [this] { return monitor(); }};
  periodic_timer gpu_poller_{"stint-gpu", [this] { return poll_gpu(); }};
  std::stop_callback<std::function<void()>> on_stop_;
};

}  // namespace stint::detail
