#pragma once

#include <algorithm>
#include <functional>
#include <mutex>
#include <optional>
#include <string>
#include <utility>

#include <stint/core/detail/posix.hpp>
#include <stint/elastic/detail/watchdog/flight_recorder.hpp>

namespace stint::detail {

/// What the training thread is doing in one generation, for the watchdog and for dumps. The thread
/// says so itself, and any thread may ask.
class thread_activity {
 public:
  /// The name of a group that has a call under way, if any has.
  using pending_probe = std::function<std::optional<std::string>()>;

  struct status {
    instant last_progress;
    std::optional<std::string> awaited;  ///< A collective, the vote or the device.
    std::optional<instant> device_wait_begun;
  };

  flight_recorder& calls() { return calls_; }

  void probe_with(pending_probe probe) {
    const std::scoped_lock lock{mutex_};
    probe_ = std::move(probe);
  }

  /// `untimed` has been spent in a declared section, or frozen.
  void note_progress(seconds untimed = {}) {
    const std::scoped_lock lock{mutex_};
    last_progress_ = clock::now();
    untimed_ += untimed;
  }

  /// The time since the last call, less what was untimed.
  seconds lap() {
    const std::scoped_lock lock{mutex_};
    const auto begun = std::exchange(lap_begun_, clock::now());
    return std::max(seconds{0}, seconds{lap_begun_ - begun} - std::exchange(untimed_, {}));
  }

  /// Calls `wait`, which the end of the generation must be able to cut short.
  void wait_for(const char* what, const std::function<void()>& wait, bool is_on_device = true) {
    {
      const std::scoped_lock lock{mutex_};
      awaited_ = what;
      last_progress_ = clock::now();
      if (is_on_device) device_wait_begun_ = last_progress_;
    }
    const scope_exit clear{[&] {
      const std::scoped_lock lock{mutex_};
      awaited_ = nullptr;
      device_wait_begun_.reset();
    }};
    wait();
  }

  status look() {
    const std::scoped_lock lock{mutex_};
    status now{last_progress_, std::nullopt, device_wait_begun_};
    if (const auto group = probe_ ? probe_() : std::nullopt) {
      now.awaited = calls_.last_call_on(group->empty() ? "the world" : *group);
    } else if (awaited_ != nullptr) {
      now.awaited = awaited_;
    }
    return now;
  }

 private:
  flight_recorder calls_;
  std::mutex mutex_;
  pending_probe probe_;
  instant last_progress_ = clock::now();
  instant lap_begun_ = last_progress_;
  seconds untimed_{};
  const char* awaited_ = nullptr;
  std::optional<instant> device_wait_begun_;
};

}  // namespace stint::detail
