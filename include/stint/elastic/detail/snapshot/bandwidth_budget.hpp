#pragma once

#include <algorithm>
#include <condition_variable>
#include <cstddef>
#include <mutex>
#include <stop_token>

#include <stint/core/time.hpp>

namespace stint::detail {

/// Spaces the parts of a replica, so that it leaves the rest of a link to votes and to the job's
/// own traffic. Any thread may call.
class bandwidth_budget {
 public:
  /// Begins a transfer. 0 is no limit.
  void begin(double bytes_per_s) {
    const std::scoped_lock lock{mutex_};
    bytes_per_s_ = bytes_per_s;
  }

  /// Waits until the parts before this one have had their time.
  void spend(std::size_t bytes, const std::stop_token& stop) {
    std::unique_lock lock{mutex_};
    if (bytes_per_s_ == 0) return;
    const auto turn = std::max(free_from_, clock::now());
    free_from_ = deadline_after(seconds{static_cast<double>(bytes) / bytes_per_s_}, turn);
    lifted_.wait_until(lock, stop, turn, [&] { return bytes_per_s_ == 0; });
  }

  /// For the rest of this transfer. Once the job waits for it, there is no traffic to make way for.
  void lift() {
    const std::scoped_lock lock{mutex_};
    bytes_per_s_ = 0;
    free_from_ = {};
    lifted_.notify_all();
  }

 private:
  std::mutex mutex_;
  std::condition_variable_any lifted_;
  double bytes_per_s_ = 0;
  instant free_from_;
};

}  // namespace stint::detail
