#pragma once

#include <condition_variable>
#include <cstddef>
#include <exception>
#include <functional>
#include <map>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

#include <stint/core/detail/serial_executor.hpp>

namespace stint::detail {

/// Runs numbered tasks in order on a few threads, for parallel reads and writes. The owner releases
/// the tasks one by one. The destructor waits for the running tasks, and drops the rest.
class thread_pool {
 public:
  /// A pool of size 0 runs each task in `await`.
  thread_pool(const char* name, std::size_t size, std::function<void(std::size_t)> task)
      : name_{name}, size_{size}, task_{std::move(task)} {}

  thread_pool(const thread_pool&) = delete;
  thread_pool& operator=(const thread_pool&) = delete;

  ~thread_pool() {
    {
      const std::scoped_lock lock{mutex_};
      is_stopped_ = true;
    }
    released_.notify_all();
  }

  /// Lets one more task begin. False if a task has failed, so that no more will.
  bool release() {
    {
      const std::scoped_lock lock{mutex_};
      if (is_stopped_) return false;
      ++allowed_;
    }
    released_.notify_one();
    if (threads_.size() < size_)
      threads_.push_back(start_thread<std::jthread>(name_, [this] { serve(); }));
    return true;
  }

  /// Waits for a task, and throws what it threw. Call it once for each released task, in order.
  void await(std::size_t number) {
    if (size_ == 0) return task_(number);
    std::unique_lock lock{mutex_};
    finished_.wait(lock, [&] { return outcomes_.contains(number); });
    const auto failure = outcomes_.extract(number).mapped();
    if (failure) std::rethrow_exception(failure);
  }

 private:
  void serve() {
    std::unique_lock lock{mutex_};
    while (true) {
      released_.wait(lock, [&] { return is_stopped_ || begun_ < allowed_; });
      if (is_stopped_) return;
      const auto number = begun_++;
      lock.unlock();
      const auto failure = exception_from([&] { task_(number); });
      lock.lock();
      outcomes_[number] = failure;
      if (failure) is_stopped_ = true;  // Nobody will ask for a later one.
      finished_.notify_one();
    }
  }

  const char* name_;
  std::size_t size_;
  std::function<void(std::size_t)> task_;
  std::mutex mutex_;
  std::condition_variable released_;
  std::condition_variable finished_;
  std::size_t allowed_ = 0;
  std::size_t begun_ = 0;
  std::map<std::size_t, std::exception_ptr> outcomes_;
  bool is_stopped_ = false;
  std::vector<std::jthread> threads_;  // Last, so that they end before the other members.
};

}  // namespace stint::detail
