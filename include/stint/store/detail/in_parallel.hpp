#pragma once

#include <algorithm>
#include <condition_variable>
#include <cstddef>
#include <exception>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

#include <stint/core/detail/worker.hpp>

namespace stint::detail {

using numbered_task = std::function<void(std::size_t number)>;

/// Hands out numbers in order as they are released, until one task has failed.
class task_dispenser {
 public:
  /// Whether it is worth releasing more.
  bool release_one() {
    const std::scoped_lock lock{mutex_};
    ++released_;
    changed_.notify_one();
    return !failure_;
  }

  void close(const std::exception_ptr& failure) {
    const std::scoped_lock lock{mutex_};
    if (!failure_) failure_ = failure;
    closed_ = true;
    changed_.notify_all();
  }

  void serve(const numbered_task& task) try {
    for (std::unique_lock lock{mutex_};; lock.lock()) {
      changed_.wait(lock, [&] { return closed_ || taken_ < released_; });
      if (failure_ || taken_ == released_) return;
      const auto number = taken_++;
      lock.unlock();
      task(number);
    }
  } catch (...) {
    close(std::current_exception());
  }

  /// Once nobody serves.
  void rethrow_failure() const {
    if (failure_) std::rethrow_exception(failure_);
  }

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  std::size_t released_ = 0;
  std::size_t taken_ = 0;
  bool closed_ = false;
  std::exception_ptr failure_;
};

/// Runs `count` tasks, `width` at a time, each after the calling thread has run its `prepare`.
/// It returns, or throws the first failure, only when none is running.
inline void in_parallel(std::size_t count, std::size_t width, const numbered_task& task,
                        const numbered_task& prepare = {}) {
  if (count == 1 && !prepare) return task(0);
  task_dispenser tasks;
  std::vector<std::thread> threads;
  threads.reserve(width);
  try {
    for (std::size_t number = 0; number < count; ++number) {
      if (number < width)
        threads.push_back(start_thread("stint-store", [&] { tasks.serve(task); }));
      if (prepare) prepare(number);
      if (!tasks.release_one()) break;
    }
    tasks.close(nullptr);
  } catch (...) {
    tasks.close(std::current_exception());
  }
  for (auto& each : threads) each.join();
  tasks.rethrow_failure();
}

}  // namespace stint::detail
