#pragma once

#include <atomic>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <thread>
#include <utility>

#include <stint/comm/detail/nccl_library.hpp>
#include <stint/core/time.hpp>
#include <stint/device/cuda.hpp>

namespace stint::detail {

/// One `ncclComm_t`, and what is pending on it. Its family's mutex guards it.
struct nccl_handle : std::enable_shared_from_this<nccl_handle> {
  struct last_call {
    cuda::event end;
    std::string name{};
    instant queued{};
    bool passed = false;
  };

  ncclComm_t comm = nullptr;
  /// The other party to a split, shrink or grow that is under way. NCCL's own thread may write or
  /// use it until `comm` is ready or aborted.
  ncclComm_t partner = nullptr;
  ncclComm_t newborn = nullptr;  ///< Where NCCL puts `comm`, and may again until that is ready.

  std::map<cudaStream_t, last_call> last_calls;
  bool in_call = false;   ///< NCCL is still taking in a call.
  int registered = 0;     ///< Buffers.
  bool exposed = false;   ///< The user has the pointer, and may be calling NCCL with it.
  bool captured = false;  ///< In a graph.
  bool may_be_parent = false;
  bool revoked = false;
  std::atomic<bool> sound = true;

  void note_call(const std::string& name, const cuda& gpu, cuda::stream& stream) {
    auto found = last_calls.find(stream.native_handle());
    if (found == last_calls.end()) {
      found = last_calls.emplace(stream.native_handle(), last_call{cuda::event{gpu}}).first;
    }
    auto& last = found->second;
    last.end.record(stream);
    last.name = name;
    last.queued = clock::now();
    last.passed = false;
  }

  /// A call that the GPU has not finished, or null.
  const last_call* pending() {
    for (auto& [stream, last] : last_calls) {
      last.passed = last.passed || last.end.passed();
      if (!last.passed) return &last;
    }
    return nullptr;
  }

  bool is_idle() { return !in_call && pending() == nullptr; }

  /// Gives up the communicator, to a task that may block for long or for ever.
  std::function<void()> aborter() {
    return [self = shared_from_this(), doomed = std::exchange(comm, nullptr)] {
      ncclCommAbort(doomed);
      if (self->partner != nullptr) ncclCommAbort(self->partner);
    };
  }

  /// A task that ends the communicator's work but leaves the pointer valid.
  std::function<void()> revoker(const nccl_library& library, instant deadline) {
    revoked = true;
    sound = false;
    return [self = shared_from_this(), target = comm, library, deadline] {
      auto state = library.revoke(target, 0);
      while (state == ncclInProgress && clock::now() < deadline) {
        std::this_thread::sleep_for(seconds{1e-3});
        state = state_of(target);
      }
      self->sound = state == ncclSuccess;
    };
  }
};

}  // namespace stint::detail
