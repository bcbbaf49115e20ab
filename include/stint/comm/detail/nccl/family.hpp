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
#include <stint/comm/detail/first_failure.hpp>
#include <stint/comm/detail/nccl/graph_hooks.hpp>
#include <stint/comm/detail/nccl/reclaimer.hpp>
#include <stint/comm/detail/nccl/settings.hpp>
#include <stint/core/detail/periodic_timer.hpp>

namespace stint::detail {

/// Communicators that fail and end together. Freeing one waits for the kernels of all, so aborting
/// them one after another can deadlock. They may also share an abort flag, so aborting one alone
/// can silently break the others.
///
/// The user's threads may be blocked on the GPU, so one thread follows its progress and another,
/// the keeper, polls NCCL and keeps the deadlines. At a failure the keeper *halts* the family: it
/// starts the aborts, which end the kernels at once and then take up to a second to free the
/// communicators. The next user's thread to wait *settles* it: it releases graphs, and waits until
/// the family is *quiet*, which means that nothing uses the user's memory. The freeing goes on
/// while the next family is created.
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
    ending_in_order_ = true;
    abort();
    settle_if_failed();
    for (const auto& each : members()) discard(each);
    if (!has_successor_) await_keeper([&] { return reclaimer_->is_idle(); });
    // Left alone after a fatal failure, since freeing it would wait for a GPU that may be stuck.
    if (!failure_.is_fatal()) delete scratch_;
  }

  const cuda& gpu() const { return gpu_; }
  const nccl_settings& settings() const { return settings_; }
  std::byte* scratch() const { return scratch_->get(); }
  graph_hooks& graphs() { return graphs_; }
  bool has_failed() const { return static_cast<bool>(failure_); }

  /// A communicator that comes after a failure is aborted too.
  handle admit(ncclComm_t comm) {
    const std::scoped_lock lock{inside_};
    members_.push_back(std::make_shared<nccl_handle>());
    members_.back()->comm = comm;
    return members_.back();
  }

  /// Its owner is gone. It stays until the family ends, which is now if its calls use buffers.
  void dismiss(nccl_handle& member) noexcept {
    member.may_be_parent = false;
    attempt([&] {
      if (!member.calls.refresh()) abort();
    });
    settle_if_failed();
  }

  /// Starts to free a member that shares nothing with the others, or has been finalized.
  void discard(const handle& member, nccl_reclaimer::ending end = ncclCommAbort) {
    const std::scoped_lock lock{inside_};
    reclaim(member, end);
    std::erase(members_, member);
  }

  /// Freeing a communicator can hold up launches until the GPU is idle, and so deadlock with a
  /// kernel that waits for them. Hence no kernel is launched before this returns.
  void await_discarded() {
    await_keeper([&] { return failure_ || reclaimer_->is_idle(); });
  }

  /// Unless the family has failed, runs `action`. What it throws fails the family.
  void attempt(const std::function<void()>& action) noexcept try {
    if (!failure_) action();
  } catch (...) {
    fail(std::current_exception());
  }

  /// The same, while no other thread is inside NCCL.
  void inside(const std::function<void()>& action) noexcept {
    const std::scoped_lock lock{inside_};
    attempt(action);
  }

  /// Makes a call in that way, which NCCL goes on with in a thread of its own.
  void begin_call(nccl_handle& member, const std::string& name,
                  const std::function<ncclResult_t()>& action) {
    attempt([&] { gpu_.make_current(); });
    inside([&] {
      member.in_call = true;
      check_nccl(action(), name);
    });
  }

  /// Polls until NCCL has taken the call in, whatever it returned: a split says `ncclSuccess` while
  /// it is still in progress. Other members are free meanwhile, since a call may wait for a peer.
  void end_call(nccl_handle& member, const std::string& name) {
    poll(name, [&] {
      auto state = ncclInProgress;
      inside([&] { check_nccl(state = state_of(member.comm), name); });
      if (state == ncclSuccess) member.in_call = false;
      return state == ncclSuccess;
    });
  }

  void call(nccl_handle& member, const std::string& name,
            const std::function<ncclResult_t()>& action) {
    begin_call(member, name, action);
    end_call(member, name);
  }

  /// A failure has cut a launch short, but NCCL's thread may still make it, behind whatever the
  /// caller puts on the stream next. That ends with the abort, which living graphs hold up.
  void await_cancelled_launch() {
    await_keeper([&] { return quiet_ || (halted_ && graphs_.any()); });
  }

  /// Until `done`, or a failure, or the timeout.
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
      inside([&] { inspect(); });  // Afterwards, since an error may be why the work ended.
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
    settle_if_failed();
    failure_.throw_if_set();
  }

  // NOLINTNEXTLINE(bugprone-exception-escape): only if memory runs out.
  void settle_if_failed() noexcept {
    if (!failure_) return;
    const std::scoped_lock alone{settling_};
    if (await_keeper([&] { return halted_.load(); })) graphs_.call_all();
    await_keeper([&] { return quiet_.load(); });
  }

  void abort() noexcept { fail(std::make_exception_ptr(regroup{"the communicator was aborted"})); }

  /// After a failure: gives up a communicator that is fit to be shrunk or grown, or null.
  ncclComm_t bequeath(nccl_handle& member) {
    settle_if_failed();
    const std::scoped_lock lock{inside_};
    const bool fit = halted_ && !failure_.is_fatal() && member.is_fit_parent();
    return fit ? std::exchange(member.comm, nullptr) : nullptr;
  }

 private:
  static constexpr seconds tick{0.01};
  static constexpr seconds moment{1e-4};
  static constexpr seconds launch_grace{0.1};

  std::vector<handle> members() {
    const std::scoped_lock lock{inside_};
    return members_;
  }

  void fail(const std::exception_ptr& problem) noexcept {
    failure_.set(problem);
    keeper_.wake();
  }

  /// Waits for what the keeper has a deadline on. False if that has passed.
  bool await_keeper(const std::function<bool()>& done) const {
    while (!failure_.is_fatal() && !done()) std::this_thread::sleep_for(moment);
    return !failure_.is_fatal();
  }

  /// Throws what has gone wrong.
  void inspect() const {
    for (const auto& each : members_) {
      check_nccl(state_of(each->comm), "NCCL");
      if (const auto late = each->calls.older_than(timeout_)) throw regroup{*late + " timed out"};
    }
  }

  /// The time to either thread's next turn.
  seconds pause() const { return failure_ && !quiet_ && !failure_.is_fatal() ? tick / 20 : tick; }

  seconds follow_gpu() try {
    if (!quiet_ && !failure_.is_fatal()) refresh();
    return pause();
  } catch (...) {
    fail(std::current_exception());
    return tick;
  }

  /// It makes no CUDA call and only ever tries the lock, so that nothing can hold it up.
  seconds keep() {
    if (!failed_at_ && failure_) {
      failed_at_ = clock::now();
      if (on_failure_ && !ending_in_order_) on_failure_(failure_.cause());
    }
    if (const std::unique_lock lock{inside_, std::try_to_lock}; lock) {
      attempt([&] { inspect(); });
      if (failed_at_ && (halted_ || !awaits_launch())) halt();
    }
    if (!failure_.is_fatal() && is_stuck()) give_up();
    if (failure_.is_fatal() && failed_at_ && on_fatal_) {
      std::exchange(on_fatal_, nullptr)(failure_.cause());
    }
    return pause();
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

  void halt() {
    bool is_any_left = false;
    for (const auto& each : members_) {
      if (each->awaits_abort_of_group()) {
        is_any_left = true;
      } else if (graphs_.any() || !each->is_fit_parent()) {
        reclaim(each, ncclCommAbort);
      }
    }
    halted_ = true;
    if (is_any_left) return;
    quiet_ = quiet_ ||
             (settings_.crashes_at_abort()
                  ? std::ranges::none_of(members_, &nccl_handle::has_pending_calls)
                  : reclaimer_->is_idle() || std::ranges::all_of(members_, &nccl_handle::is_idle));
  }

  void reclaim(const handle& member, nccl_reclaimer::ending end) {
    member->may_be_parent = false;
    if (member->comm == nullptr) return;
    const bool would_crash = end == ncclCommAbort && settings_.crashes_at_abort();
    would_crash ? reclaimer_->leak(member) : reclaimer_->start(member, end);
  }

  bool is_stuck() {
    if (has_successor_) return false;
    if (failed_at_ && !halted_) return elapsed_since(*failed_at_) > abort_timeout_;
    // While graphs live an abort cannot end, and releasing them is up to the user's thread.
    if (halted_ && graphs_.any()) reclaimer_->extend_deadline();
    return ((halted_ && !quiet_) || !reclaimer_->is_idle()) && reclaimer_->is_past_deadline();
  }

  void give_up() {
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

  std::recursive_mutex inside_;
  std::vector<handle> members_;
  graph_hooks graphs_;

  first_failure failure_;
  std::optional<instant> failed_at_;  ///< When the keeper learnt of it.
  std::atomic<bool> halted_ = false;
  std::atomic<bool> quiet_ = false;
  std::recursive_mutex settling_;  ///< A hook may destroy a communicator.
  std::atomic<bool> ending_in_order_ = false;
  std::atomic<bool> has_successor_ = false;

  periodic_timer keeper_{"stint-nccl", [this] { return keep(); }};
  periodic_timer follower_{"stint-gpu", [this] { return follow_gpu(); }};
  std::stop_callback<std::function<void()>> on_stop_;
};

}  // namespace stint::detail
