#pragma once

#include <atomic>

#include <stint/comm/detail/nccl/library.hpp>
#include <stint/comm/detail/nccl/pending_calls.hpp>

namespace stint::detail {

/// A member of an `nccl_family`: one `ncclComm_t`, and what must be known to abort it safely. The
/// family's lock guards all but the atomics and `calls`.
struct nccl_handle {
  ncclComm_t comm = nullptr;
  /// The other party to a split, shrink or grow that is under way. NCCL's own thread may write or
  /// use it until `comm` is ready or aborted.
  ncclComm_t partner = nullptr;
  ncclComm_t init_output = nullptr;  ///< Where NCCL puts `comm`, and may again until that is ready.

  pending_calls calls;
  std::atomic<bool> in_call = false;    ///< NCCL has not yet accepted the last call.
  std::atomic<bool> launching = false;  ///< That call goes onto a stream.
  bool follows_in_group = false;        ///< Its call is in a group that another communicator began.
  int registered = 0;                   ///< How many buffers are registered.
  bool exposed = false;                 ///< The user has the pointer.
  bool captured = false;                ///< A CUDA graph has captured a call.

  std::atomic<bool> may_be_parent = false;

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

  /// Whether the communicator can outlive its family's failure, to be shrunk or grown.
  bool is_reusable() const { return may_be_parent && is_idle() && state_of(comm) == ncclSuccess; }
};

}  // namespace stint::detail
