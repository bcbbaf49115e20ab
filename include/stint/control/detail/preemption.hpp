#pragma once

#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <csignal>
#include <vector>

#include <stint/control/preemption_options.hpp>

namespace stint::detail {

/// Receives the scheduler's and the terminal's notices to this process, and knows the job's end
/// time. Any thread may call.
class preemption {
 public:
  preemption(const preemption_options& setup, bool has_launcher) {
    // A margin that takes the whole time would have the job requeued for ever.
    if (const seconds left{setup.end_time - unix_time()}; setup.end_time > 0) {
      stop_at_ = deadline_after(std::max(left - setup.stop_margin, left / 2));
    }
    if (!setup.handle_signals) return;
    owner() = ::getpid();
    std::vector<int> signals{SIGTERM, SIGUSR1};
    // A launcher turns an interrupt into SIGTERM, and sends SIGINT only to end the process at once.
    if (!has_launcher) signals.insert(signals.end(), {SIGINT, SIGHUP});
    for (const int each : signals) {
      struct sigaction action{};
      if (::sigaction(each, nullptr, &action) != 0 || action.sa_handler != SIG_DFL) continue;
      action.sa_sigaction = on_signal;
      action.sa_flags =
          static_cast<int>(SA_SIGINFO | SA_RESTART | (each == SIGINT ? SA_RESETHAND : 0));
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
  /// A forked worker inherits the handler. It dies of a signal from within its process group, as it
  /// would without stint. A notice from outside it leaves to the trainer, which needs it for a last
  /// step.
  static void on_signal(int number, siginfo_t* origin, void* /*context*/) {
    if (::getpid() == owner()) {
      flag_of(number) = true;
    } else if (origin->si_pid != 0 && ::getpgid(origin->si_pid) == ::getpgrp()) {
      std::signal(number, SIG_DFL);
      std::raise(number);
    }
  }

  // A handler can reach nothing but statics.

  static std::atomic<pid_t>& owner() {
    static constinit std::atomic<pid_t> process = 0;
    return process;
  }

  static std::atomic<bool>& flag_of(int signal) {
    static constinit std::atomic<bool> leave = false;
    static constinit std::atomic<bool> stop = false;
    return signal == SIGUSR1 ? stop : leave;
  }

  instant stop_at_ = instant::max();
  std::atomic<bool> is_asked_ = false;
  std::vector<int> handled_;
};

}  // namespace stint::detail
