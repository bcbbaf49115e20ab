#pragma once

#include <condition_variable>
#include <functional>
#include <mutex>
#include <thread>
#include <utility>

#include <stint/core/detail/serial_executor.hpp>

namespace stint::detail {

/// Calls `tick` on a thread of its own, again and again, after the pause that it returns.
class periodic_timer {
 public:
  periodic_timer(const char* name, std::function<seconds()> tick)
      : tick_{std::move(tick)}, thread_{start_thread(name, [this] { run(); })} {}

  periodic_timer(const periodic_timer&) = delete;
  periodic_timer& operator=(const periodic_timer&) = delete;

  ~periodic_timer() {
    signal(closing_);
    thread_.join();
  }

  /// Cuts the pause short, so that a tick follows even if the destructor does. Any thread may call.
  void wake() { signal(woken_); }

 private:
  void signal(bool& flag) {
    const std::scoped_lock lock{mutex_};
    flag = true;
    changed_.notify_one();
  }

  void run() {
    for (bool closing = false; !closing;) {
      const auto next = deadline_after(tick_());
      std::unique_lock lock{mutex_};
      changed_.wait_until(lock, next, [&] { return woken_ || closing_; });
      closing = !std::exchange(woken_, false) && closing_;
    }
  }

  std::function<seconds()> tick_;
  std::mutex mutex_;
  std::condition_variable changed_;
  bool woken_ = false;
  bool closing_ = false;
  std::thread thread_;
};

}  // namespace stint::detail
