#pragma once

#include <atomic>
#include <memory>
#include <utility>

#include <stint/comm/detail/nccl/handle.hpp>
#include <stint/core/detail/parallel_tasks.hpp>

namespace stint::detail {

/// Aborts or destroys communicators in the background, each on a thread of its own, since one can
/// wait for another or never return. A family hands it on to its successor. Any thread may call.
class nccl_reclaimer {
 public:
  using ending = ncclResult_t (*)(ncclComm_t);

  nccl_reclaimer(int gpu, seconds timeout) : gpu_{gpu}, timeout_{timeout} {}

  /// Takes the member's communicator, under its family's lock.
  void start(const std::shared_ptr<nccl_handle>& member, ending end) {
    extend_deadline();
    tasks_.start("stint-abort",
                 [member, end, gpu = gpu_, doomed = std::exchange(member->comm, {})] {
                   const outside_capture unrelated{gpu};
                   end(doomed);
                   if (member->partner != nullptr) ncclCommAbort(member->partner);
                 });
  }

  /// Takes it too, but leaves it to the end of the process. NCCL's thread may write to the member.
  void leak(const std::shared_ptr<nccl_handle>& member) {
    extend_deadline();
    member->comm = nullptr;
    new std::shared_ptr{member};  // NOLINT(bugprone-unused-return-value)
  }

  bool is_idle() const { return tasks_.idle(); }

  void extend_deadline() { due_ = deadline_after(timeout_); }
  bool is_past_deadline() const { return clock::now() > due_.load(); }

 private:
  int gpu_;
  seconds timeout_;
  std::atomic<instant> due_ = instant::max();
  parallel_tasks tasks_;
};

}  // namespace stint::detail
