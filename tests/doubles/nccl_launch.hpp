#pragma once

#include <atomic>
#include <mutex>
#include <vector>

#include "nccl_kernel.hpp"

namespace doubles {

/// Adds a call to this thread's group, which is launched at once unless the caller has one open.
ncclResult_t submit(kernel work);

/// The kernels of one group on non-blocking communicators, until they are on their streams. That
/// takes the connections that they are the first to need, and then a few polls.
class pending_launch {
 public:
  explicit pending_launch(std::vector<kernel> kernels, int connecting);

  /// Runs one communicator's part of the group's thread. `connect` says whether it has succeeded.
  void run(const std::function<bool()>& connect);
  bool is_aborted() const { return is_aborted_; }

  /// Whether the launch is over.
  bool poll();

  /// As in NCCL, only the first abort of the group's communicators waits for its thread.
  void abort(const ncclComm& comm);

 private:
  void end(bool goes_ahead);

  std::mutex mutex_;
  std::vector<kernel> kernels_;
  std::atomic<int> connecting_;
  std::atomic<int> running_;
  std::atomic<bool> is_aborted_ = false;
  int polls_to_go_;
};

}  // namespace doubles
