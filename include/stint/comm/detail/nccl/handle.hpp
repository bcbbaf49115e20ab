#pragma once

#include <atomic>

#include <stint/comm/detail/nccl/library.hpp>
#include <stint/comm/detail/nccl/pending_calls.hpp>

namespace stint::detail {

/// One `ncclComm_t`. Its family's lock guards all but the atomics and `calls`.
struct nccl_handle {
  ncclComm_t comm = nullptr;
  /// The other party to a split, shrink or grow that is under way. NCCL's own thread may write or
  /// use it until `comm` is ready or aborted.
  ncclComm_t partner = nullptr;
  ncclComm_t newborn = nullptr;  ///< Where NCCL puts `comm`, and may again until that is ready.

  pending_calls calls;
  std::atomic<bool> in_call = false;    ///< NCCL is still taking one in.
  std::atomic<bool> launching = false;  ///< That call goes onto a stream.
  bool follows_in_group = false;        ///< It is of a group that another communicator began.
  int registered = 0;                   ///< Buffers.
  bool exposed = false;                 ///< The user has the pointer.
  bool captured = false;                ///< In a graph.

  std::atomic<bool> may_be_parent = false;

  bool has_pending_calls() const { return launching || !calls.known_to_be_none(); }

  /// Whether it is certain that neither a kernel nor the network uses the user's memory for it.
  bool is_idle() const {
    return !in_call && !exposed && !captured && registered == 0 && !has_pending_calls();
  }

  /// One thread of NCCL's launches a group, and only the first abort waits for it. Another would
  /// free this communicator under that thread.
  bool awaits_abort_of_group() const {
    return launching && follows_in_group && state_of(comm) == ncclInProgress;
  }

  /// A parent outlives its family's failure, to be shrunk or grown.
  bool is_fit_parent() const { return may_be_parent && is_idle() && state_of(comm) == ncclSuccess; }
};

}  // namespace stint::detail
