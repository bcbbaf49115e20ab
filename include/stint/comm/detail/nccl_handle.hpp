#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <thread>
#include <utility>

#include <stint/comm/detail/nccl_library.hpp>
#include <stint/comm/detail/nccl_pending_calls.hpp>

namespace stint::detail {

/// One `ncclComm_t`. Its family's lock guards all but the atomics and `calls`.
struct nccl_handle : std::enable_shared_from_this<nccl_handle> {
  ncclComm_t comm = nullptr;
  /// The other party to a split, shrink or grow that is under way. NCCL's own thread may write or
  /// use it until `comm` is ready or aborted.
  ncclComm_t partner = nullptr;
  ncclComm_t newborn = nullptr;  ///< Where NCCL puts `comm`, and may again until that is ready.

  pending_calls calls;
  std::atomic<bool> in_call = false;  ///< NCCL is still taking one in.
  int registered = 0;                 ///< Buffers.
  bool exposed = false;               ///< The user has the pointer.
  bool captured = false;              ///< In a graph.

  std::atomic<bool> may_be_parent = false;
  bool revoked = false;

  /// A parent outlives its family's failure, so all its work must be known and have ended.
  bool is_fit_parent() const {
    return may_be_parent && !in_call && !exposed && !captured && registered == 0 &&
           state_of(comm) == ncclSuccess;
  }

  /// Gives up the communicator, to a task that may block for long or for ever.
  std::function<void()> ender(ncclResult_t (*end)(ncclComm_t)) {
    return [self = shared_from_this(), doomed = std::exchange(comm, nullptr), end] {
      end(doomed);
      if (self->partner != nullptr) ncclCommAbort(self->partner);
    };
  }

  /// A task that ends the communicator's work without freeing it.
  std::function<void()> revoker(const nccl_library& library, instant deadline) {
    revoked = true;
    return [self = shared_from_this(), target = comm, library, deadline] {
      auto state = library.revoke(target, 0);
      while (is_underway(state) && clock::now() < deadline) {
        state = state_of(target);
        if (state == ncclSuccess) return;
        std::this_thread::sleep_for(seconds{1e-3});
      }
      self->may_be_parent = false;
    };
  }
};

}  // namespace stint::detail
