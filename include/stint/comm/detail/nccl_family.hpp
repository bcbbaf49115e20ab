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
#include <stint/comm/detail/graph_hooks.hpp>
#include <stint/comm/detail/nccl_handle.hpp>
#include <stint/core/detail/parallel_tasks.hpp>
#include <stint/core/detail/posix.hpp>
#include <stint/core/detail/ticker.hpp>

namespace stint::detail {

/// Communicators that fail and end together. Freeing one waits for the kernels of all, so aborting
/// them one after another can deadlock. They may also share an abort flag, so aborting one alone
/// can silently break the others.
///
/// The user's threads may be blocked on the GPU, so one thread follows its progress and another,
/// the keeper, polls NCCL. At a failure the keeper *halts* all members, which ends their kernels.
/// The next user's thread to wait then *settles* them: it releases graphs, and waits for the
/// aborts.
class nccl_family {
 public:
  using handle = std::shared_ptr<nccl_handle>;

  nccl_family(const cuda& gpu, const bootstrap& setup)
      : gpu_{gpu},
        timeout_{setup.timeout},
        abort_timeout_{setup.abort_timeout},
        on_failure_{setup.on_failure},
        on_fatal_{setup.on_fatal},
        spare_byte_{new std::shared_ptr{gpu.allocate(1)}},
        on_stop_{setup.stop, [this] { abort(); }} {}

  nccl_family(const nccl_family&) = delete;
  nccl_family& operator=(const nccl_family&) = delete;

  ~nccl_family() {
    for (const auto& each : members()) each->may_be_parent = false;
    ending_in_order_ = true;
    abort();
    settle_if_failed();
    // Left alone after a fatal failure, since freeing it would wait for a GPU that may be stuck.
    if (!failure_.is_fatal()) delete spare_byte_;
  }

  const cuda& gpu() const { return gpu_; }
  const nccl_library& library() const { return library_; }
  std::byte* spare_byte() const { return spare_byte_->get(); }
  graph_hooks& graphs() { return graphs_; }

  /// A communicator that comes after a failure is aborted when the family is next settled.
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

  /// Frees a member that shares nothing with the others, or has been finalized.
  void discard(const handle& member, ncclResult_t (*end)(ncclComm_t) = ncclCommAbort) {
    inside([&] {
      start_ending(*member, end);
      std::erase(members_, member);
    });
    if (!failure_) await_tasks();
    throw_if_failed();
  }

  /// Unless the family has failed, runs `action` while no other thread is inside NCCL. What it
  /// throws fails the family.
  void inside(const std::function<void()>& action) noexcept {
    const std::scoped_lock lock{inside_};
    attempt(action);
  }

  /// Makes a call in that way, and polls until NCCL has taken it in. If it went onto a `stream`,
  /// it is noted in the member's `calls`.
  void call(nccl_handle& member, const std::string& name,
            const std::function<ncclResult_t()>& action, cuda::stream* stream = nullptr) {
    const std::scoped_lock turn{calling_};
    const bool captured = stream != nullptr && check_stream(*stream);
    attempt([&] { gpu_.make_current(); });
    const scope_exit launch_is_over{[&] { launching_ = false; }};
    inside([&] {
      launching_ = stream != nullptr;
      member.in_call = true;
      member.captured = member.captured || captured;
      check_nccl(action(), name);
    });
    // Whatever the call returned: a split says `ncclSuccess` while it is still in progress.
    poll(name, [&] {
      auto state = ncclInProgress;
      inside([&] { check_nccl(state = state_of(member.comm), name); });
      if (state != ncclSuccess) return false;
      if (stream != nullptr && !captured) member.calls.note(name, gpu_, *stream);
      member.in_call = false;
      return true;
    });
    if (launching_ && member.in_call) see_launch_out(member);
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
    while (!halted_ && !failure_.is_fatal()) std::this_thread::sleep_for(moment);
    if (failure_.is_fatal()) return;
    unsettled_ = false;
    graphs_.call_all();
    if (!await_tasks()) return;
    {
      const std::scoped_lock lock{inside_};
      for (const auto& each : members_) {
        if (!each->may_be_parent) start_ending(*each);
      }
    }
    await_tasks();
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

  void attempt(const std::function<void()>& action) noexcept try {
    if (!failure_) action();
  } catch (...) {
    fail(std::current_exception());
  }

  /// Whether it is being captured.
  bool check_stream(const cuda::stream& stream) {
    if (stream.native_handle() == cudaStreamPerThread) {
      throw config_error{
          "NCCL launches from a thread of its own, so cudaStreamPerThread cannot work"};
    }
    bool captured = false;
    attempt([&] { captured = stream.is_capturing(); });
    if (!captured || graphs_.any() || failure_) return captured;
    throw config_error{
        "a collective is being captured, but no on_release hook would destroy the graph; NCCL "
        "cannot abort a communicator while a graph refers to it"};
  }

  /// A failure has cut a call short, but NCCL's thread may still launch it, behind whatever the
  /// caller puts on the stream next. That ends with the launch or with the abort.
  void see_launch_out(const nccl_handle& member) {
    while (!halted_ && !failure_.is_fatal()) {
      if (const std::scoped_lock lock{inside_}; !halted_) {
        if (state_of(member.comm) != ncclInProgress) return;
      }
      std::this_thread::sleep_for(moment);
    }
    if (!graphs_.any() && !failure_.is_fatal()) await_tasks();
  }

  /// Throws what has gone wrong.
  void inspect() const {
    for (const auto& each : members_) {
      check_nccl(state_of(each->comm), "NCCL");
      if (const auto late = each->calls.older_than(timeout_)) throw regroup{*late + " timed out"};
    }
  }

  seconds follow_gpu() {
    attempt([&] { refresh(); });
    return tick;
  }

  /// It makes no CUDA call and only ever tries the lock, so that nothing can hold it up.
  seconds keep() {
    if (failure_ && !halt_due_) {
      halt_due_ = deadline_after(abort_timeout_);
      launch_due_ = deadline_after(std::min(launch_grace, abort_timeout_ / 4));
      if (on_failure_ && !ending_in_order_) on_failure_(failure_.cause());
    }
    if (const std::unique_lock lock{inside_, std::try_to_lock}; lock && !halted_) {
      attempt([&] { inspect(); });
      if (halt_due_ && (!launching_ || clock::now() > launch_due_)) halt();
    }
    // While graphs live an abort cannot end, and releasing them is up to the user's thread.
    const bool stuck = !halted_ || (!graphs_.any() && unsettled_ && !tasks_.idle());
    if (halt_due_ && stuck && clock::now() > *halt_due_ && !failure_.is_fatal()) give_up();
    if (failure_.is_fatal() && halt_due_ && on_fatal_) {
      std::exchange(on_fatal_, nullptr)(failure_.cause());
    }
    return failure_ && !halted_ && !failure_.is_fatal() ? moment : tick;
  }

  void halt() {
    for (const auto& each : members_) {
      const bool stays = !graphs_.any() && each->is_fit_parent();
      if (stays && each->calls.known_to_be_none()) continue;
      if (stays && library_.revoke != nullptr) {
        tasks_.start("stint-abort", each->revoker(library_, deadline_after(abort_timeout_ / 2)));
      } else {
        start_ending(*each);
      }
    }
    halted_ = true;
  }

  void start_ending(nccl_handle& member, ncclResult_t (*end)(ncclComm_t) = ncclCommAbort) {
    member.may_be_parent = false;
    if (member.comm == nullptr) return;
    tasks_.start("stint-abort", [task = member.ender(end)] {
      const outside_capture unrelated;
      task();
    });
  }

  bool await_tasks() {
    if (!tasks_.await(deadline_after(abort_timeout_))) give_up();
    return !failure_.is_fatal();
  }

  void give_up() {
    const std::string hint = graphs_.ever() ? "; did on_release destroy every graph?" : "";
    fail(std::make_exception_ptr(fatal_error{"an NCCL abort did not return" + hint}));
  }

  nccl_library library_ = nccl_library::loaded();
  cuda gpu_;
  seconds timeout_;
  seconds abort_timeout_;
  std::function<void(const std::string&)> on_failure_;
  std::function<void(const std::string&)> on_fatal_;
  std::shared_ptr<std::byte>* spare_byte_;

  std::mutex calling_;  ///< NCCL takes in one call at a time.
  std::recursive_mutex inside_;
  std::vector<handle> members_;
  graph_hooks graphs_;

  first_failure failure_;
  std::optional<instant> halt_due_;
  std::atomic<bool> launching_ = false;  ///< A call onto a stream is being taken in.
  instant launch_due_;
  std::atomic<bool> halted_ = false;
  std::recursive_mutex settling_;  ///< A hook may destroy a communicator.
  std::atomic<bool> unsettled_ = true;
  std::atomic<bool> ending_in_order_ = false;
  parallel_tasks tasks_;

  ticker keeper_{"stint-nccl", [this] { return keep(); }};
  ticker follower_{"stint-gpu", [this] { return follow_gpu(); }};
  std::stop_callback<std::function<void()>> on_stop_;
};

}  // namespace stint::detail
