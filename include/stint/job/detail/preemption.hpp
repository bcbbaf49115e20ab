#pragma once

#include <algorithm>
#include <atomic>
#include <csignal>
#include <vector>

#include <stint/job/options.hpp>

namespace stint::detail {

/// The scheduler's notices to this process. Any thread may call.
class preemption {
 public:
  explicit preemption(const options& setup) {
    // A margin that takes the whole time would have the job requeued for ever.
    if (const seconds left{setup.end_time - unix_time()}; setup.end_time > 0) {
      stop_at_ = deadline_after(std::max(left - setup.stop_margin, left / 2));
    }
    if (!setup.handle_signals) return;
    for (const int each : {SIGTERM, SIGUSR1}) {
      struct sigaction action{};
      if (::sigaction(each, nullptr, &action) != 0 || action.sa_handler != SIG_DFL) continue;
      action.sa_handler = [](int number) { flag_of(number) = true; };
      action.sa_flags = SA_RESTART;
      ::sigaction(each, &action, nullptr);
      handled_.push_back(each);
    }
  }

  preemption(const preemption&) = delete;
  preemption& operator=(const preemption&) = delete;

  ~preemption() {
    for (const int each : handled_) {
      std::signal(each, SIG_DFL);
      flag_of(each) = false;
    }
  }

  void stop_job() { is_asked_ = true; }

  /// Whether this process has to go, and perhaps all others too.
  static bool must_leave() { return flag_of(SIGTERM); }

  /// Whether the whole job has to, rather than begin a step of that length.
  bool must_stop(seconds step = {}) const {
    return is_asked_ || flag_of(SIGUSR1) || deadline_after(step) > stop_at_;
  }

 private:
  /// A handler can reach nothing but a static.
  static std::atomic<bool>& flag_of(int signal) {
    static constinit std::atomic<bool> terminate = false;
    static constinit std::atomic<bool> stop = false;
    return signal == SIGTERM ? terminate : stop;
  }

  instant stop_at_ = instant::max();
  std::atomic<bool> is_asked_ = false;
  std::vector<int> handled_;
};

}  // namespace stint::detail
