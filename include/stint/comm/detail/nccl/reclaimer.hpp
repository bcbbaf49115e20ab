#pragma once

#include <atomic>
#include <memory>
#include <utility>

#include <stint/comm/detail/nccl/handle.hpp>
#include <stint/core/detail/parallel_tasks.hpp>

namespace stint::detail {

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
