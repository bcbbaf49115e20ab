#pragma once

#include <nccl.h>

#include <atomic>
#include <functional>
#include <mutex>
#include <stop_token>
#include <string>
#include <thread>

#include <stint/core/detail/worker.hpp>
#include <stint/device/cuda.hpp>

static_assert(NCCL_VERSION_CODE >= NCCL_VERSION(2, 27, 0), "stint needs NCCL 2.27 or later");

namespace stint::detail {

inline bool is_underway(ncclResult_t status) {
  return status == ncclSuccess || status == ncclInProgress;
}

/// Owns a non-blocking `ncclComm_t`, and keeps its first failure.
///
/// NCCL allows an abort only while no other thread is inside it, so every call takes the mutex.
/// Each handle aborts on a thread of its own, because aborting two communicators one after the
/// other can deadlock.
class nccl_handle {
 public:
  nccl_handle(const cuda& gpu, seconds timeout, const std::stop_token& stop)
      : gpu_{gpu}, timeout_{timeout}, on_stop_{stop, [this] { abort(); }} {}

  nccl_handle(const nccl_handle&) = delete;
  nccl_handle& operator=(const nccl_handle&) = delete;
  ~nccl_handle() { abort(); }

  /// Takes over a communicator that may still be initialising.
  void adopt(ncclComm_t created) {
    std::unique_lock lock{shared_->mutex};
    if (aborted_) {
      ncclCommAbort(created);
    } else {
      shared_->comm = created;
    }
    lock.unlock();
    poll("a new communicator", [](ncclResult_t status) { return status == ncclSuccess; });
  }

  /// Makes an NCCL call unless one has failed, and polls until NCCL has taken it in.
  void call(const std::string& name, const std::function<ncclResult_t(ncclComm_t&)>& action) {
    {
      const std::scoped_lock lock{shared_->mutex};
      if (aborted_) return;
      gpu_.make_current();
      check(name, action(shared_->comm));
    }
    poll(name, [](ncclResult_t status) { return status == ncclSuccess; });
  }

  /// Watches for asynchronous errors until `done`, or aborts at the deadline.
  void poll(const std::string& name, const std::function<bool(ncclResult_t)>& done) {
    for (const auto deadline = deadline_after(timeout_);; std::this_thread::yield()) {
      const std::scoped_lock lock{shared_->mutex};
      if (aborted_) return;
      ncclResult_t status = ncclSuccess;
      if (shared_->comm != nullptr) check(name, ncclCommGetAsyncError(shared_->comm, &status));
      check(name, status);
      if (aborted_ || done(status)) return;
      if (clock::now() > deadline) fail(name + " timed out", false);
    }
  }

  void throw_if_failed() {
    if (!aborted_) return;
    abort();  // Returns once whoever began the abort has queued it.
    // Kernels use the caller's buffers until the abort has ended them.
    if (!aborter_.drain(timeout_)) throw error{"ncclCommAbort did not return"};
    const std::scoped_lock lock{shared_->mutex};
    if (misused_) throw config_error{failure_};
    throw regroup{failure_};
  }

  void abort() noexcept {
    std::call_once(abort_once_, [this] {
      aborted_ = true;
      aborter_.post([shared = shared_, gpu = gpu_] {
        const std::scoped_lock lock{shared->mutex};
        cudaSetDevice(gpu.ordinal());
        if (shared->comm != nullptr) ncclCommAbort(std::exchange(shared->comm, nullptr));
      });
    });
  }

 private:
  struct shared_comm {
    std::mutex mutex;
    ncclComm_t comm = nullptr;
  };

  void check(const std::string& name, ncclResult_t status) {
    if (is_underway(status) || aborted_) return;
    fail(name + ": " + ncclGetErrorString(status) + ": " + ncclGetLastError(shared_->comm),
         status == ncclInvalidArgument || status == ncclInvalidUsage);
  }

  void fail(std::string why, bool misused) {
    failure_ = std::move(why);
    misused_ = misused;
    abort();
  }

  cuda gpu_;
  seconds timeout_;
  std::shared_ptr<shared_comm> shared_ = std::make_shared<shared_comm>();
  std::string failure_ = "the communicator was aborted";
  bool misused_ = false;
  std::once_flag abort_once_;
  std::atomic<bool> aborted_ = false;
  worker aborter_{"stint-abort", timeout_};
  std::stop_callback<std::function<void()>> on_stop_;
};

}  // namespace stint::detail
