#pragma once

#include <algorithm>
#include <cstdint>
#include <map>
#include <mutex>
#include <optional>
#include <string>
#include <utility>

#include <stint/core/time.hpp>
#include <stint/device/cuda.hpp>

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

}  // namespace stint::detail
