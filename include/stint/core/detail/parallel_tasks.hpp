#pragma once

#include <condition_variable>
#include <functional>
#include <memory>
#include <mutex>
#include <utility>

#include <stint/core/detail/serial_executor.hpp>

namespace stint::detail {

/// Runs each task at once on a thread of its own, for work that may never return, such as an NCCL
/// abort or a read from a store. Nothing joins the threads, so a task must own all that it touches.
class parallel_tasks {
 public:
  void start(const char* name, std::function<void()> task) {
    const std::scoped_lock lock{count_->mutex};
    start_thread(name, [count = count_, task = std::move(task)]() mutable {
      std::exchange(task, nullptr)();
      const std::scoped_lock ended{count->mutex};
      --count->running;
      count->changed.notify_all();
    }).detach();
    ++count_->running;
  }

  /// Waits for all tasks. False if one is still running at the deadline.
  bool await(instant deadline) const {
    std::unique_lock lock{count_->mutex};
    return count_->changed.wait_until(lock, deadline, [&] { return count_->running == 0; });
  }

  bool idle() const { return await({}); }

 private:
  struct counter {
    std::mutex mutex;
    std::condition_variable changed;
    int running = 0;
  };

  std::shared_ptr<counter> count_ = std::make_shared<counter>();
};

}  // namespace stint::detail
