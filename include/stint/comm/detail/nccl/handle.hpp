#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <utility>

#include <stint/comm/detail/nccl/group_config.hpp>
#include <stint/comm/detail/nccl/group_history.hpp>
#include <stint/comm/detail/nccl/library.hpp>
#include <stint/core/detail/parallel_tasks.hpp>
#include <stint/core/time.hpp>
#include <stint/device/cuda.hpp>

// One communicator of an `nccl_family`: what it has under way, and how it is freed.
namespace stint::detail {

/// Tracks whether an NCCL communicator's calls have finished, by an event after the last call on
/// each stream.
///
/// Any CUDA call can block behind a hung kernel. So no CUDA call is made under the lock, and the
/// thread that must abort that kernel uses only the queries that do not ask the GPU.
class pending_calls {
 public:
  /// Records a call that has just been put on `stream`. One thread at a time.
  void note(const std::string& name, const cuda& gpu, cuda::stream& stream) {
    std::unique_lock lock{mutex_};
    auto found = streams_.find(stream.native_handle());
    if (found == streams_.end()) {
      lock.unlock();
      last_call first{cuda::event{gpu}};
      lock.lock();
      found = streams_.emplace(stream.native_handle(), std::move(first)).first;
    }
    auto& last = found->second;
    last.name = name;
    last.queued = clock::now();
    ++last.begun;
    lock.unlock();
    last.end.record(stream);
    lock.lock();
    last.recorded = last.begun;
  }

  /// Asks the GPU, and tells whether all calls have finished.
  bool refresh() {
    std::unique_lock lock{mutex_};
    for (auto& [stream, last] : streams_) {
      const auto recorded = last.recorded;
      if (last.passed == recorded) continue;
      lock.unlock();
      const bool passed = last.end.passed();
      lock.lock();
      if (passed) last.passed = std::max(last.passed, recorded);
    }
    lock.unlock();
    return known_to_be_none();
  }

  /// The name of a call older than `age` that is not known to have finished.
  std::optional<std::string> older_than(seconds age) const {
    const std::scoped_lock lock{mutex_};
    for (const auto& [stream, last] : streams_) {
      if (last.passed != last.begun && elapsed_since(last.queued) > age) return last.name;
    }
    return std::nullopt;
  }

  bool known_to_be_none() const { return !older_than(seconds{-1}); }

 private:
  struct last_call {
    cuda::event end;
    std::string name{};
    instant queued{};
    std::uint64_t begun = 0;  ///< These three count calls.
    std::uint64_t recorded = 0;
    std::uint64_t passed = 0;
  };

  mutable std::mutex mutex_;
  std::map<cudaStream_t, last_call> streams_;
};

/// A member of an `nccl_family`: one `ncclComm_t`, and what must be known to abort it safely. The
/// family's lock guards all but the atomics and `calls`.
struct nccl_handle {
  ncclComm_t comm = nullptr;
  /// The other party to a split, shrink or grow that is under way. NCCL's own thread may write or
  /// use it until `comm` is ready or aborted.
  ncclComm_t partner = nullptr;
  ncclComm_t init_output = nullptr;  ///< Where NCCL puts `comm`, and may again until that is ready.
  ncclWindow_t window_output = nullptr;  ///< Likewise, for a window that is being registered.

  std::optional<priority_stream> priority;
  pending_calls calls;
  std::atomic<bool> in_call = false;    ///< NCCL has not yet accepted the last call.
  std::atomic<bool> launching = false;  ///< That call goes onto a stream.
  bool follows_in_group = false;        ///< Its call is in a group that another communicator began.
  int registered = 0;                   ///< How many buffers and windows are registered.
  bool exposed = false;                 ///< The user has the pointer.
  bool captured = false;                ///< A CUDA graph has captured a call.

  std::atomic<bool> may_be_parent = false;
  std::optional<group_history> history;  ///< Of a group that the next generation may keep.
  bool is_kept = false;                  ///< It comes from the last generation.

  bool has_pending_calls() const { return launching || !calls.known_to_be_none(); }

  /// Whether it is certain that neither a kernel nor the network uses the user's memory for it.
  bool is_idle() const {
    return !in_call && !exposed && !captured && registered == 0 && !has_pending_calls();
  }

  /// Whether this member's abort must wait. One thread of NCCL's launches a group, and only the
  /// first communicator's abort waits for that thread. Another would free memory that it uses.
  bool awaits_abort_of_group() const {
    return launching && follows_in_group && state_of(comm) == ncclInProgress;
  }

  /// Whether the communicator can outlive its family's failure, to be kept, shrunk or grown.
  bool is_reusable() const {
    return (may_be_parent || history) && is_idle() && state_of(comm) == ncclSuccess;
  }
};

/// Aborts or destroys a family's communicators in the background. Each gets a thread of its own,
/// since one abort can wait for another or never return. The next family inherits the reclaimer.
/// Any thread may call.
class nccl_reclaimer {
 public:
  using free_function = ncclResult_t (*)(ncclComm_t);

  nccl_reclaimer(int gpu, seconds timeout) : gpu_{gpu}, timeout_{timeout} {}

  /// Takes the member's communicator, under its family's lock.
  void start(const std::shared_ptr<nccl_handle>& member, free_function free_comm) {
    extend_deadline();
    tasks_.start("stint-abort",
                 [member, free_comm, gpu = gpu_, comm = std::exchange(member->comm, {})] {
                   const outside_capture unrelated{gpu};
                   free_comm(comm);
                   if (member->partner != nullptr) ncclCommAbort(member->partner);
                 });
  }

  /// Takes the communicator but never frees it, nor the member, which NCCL's thread may write to.
  void leak(const std::shared_ptr<nccl_handle>& member) {
    extend_deadline();
    member->comm = nullptr;
    new std::shared_ptr{member};  // NOLINT(bugprone-unused-return-value)
  }

  bool is_idle() const { return tasks_.idle(); }

  void extend_deadline() { deadline_ = deadline_after(timeout_); }
  bool is_past_deadline() const { return clock::now() > deadline_.load(); }

 private:
  int gpu_;
  seconds timeout_;
  std::atomic<instant> deadline_ = instant::max();
  parallel_tasks tasks_;
};

}  // namespace stint::detail
