#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <deque>
#include <exception>
#include <functional>
#include <limits>
#include <mutex>
#include <thread>
#include <utility>

#include <stint/core/detail/serial_executor.hpp>
#include <stint/core/error.hpp>

namespace stint::detail {

/// The tasks of a `cpu::stream`, and its thread. A *position* is a count of tasks, which has passed
/// once so many have run. Events share the queue with their stream, and may outlive that.
///
/// Handing a small collective to the thread and back costs ten times the collective. So a caller
/// that would block for the library's own tasks runs them itself. For a millisecond after that, the
/// thread polls for such tasks instead of being woken for each, since their caller is likely to
/// come for those too. The user's tasks always run on the thread, and wake it at once.
class stream_queue {
 public:
  using position = std::uint64_t;

  /// Queues a task for the thread.
  void push(std::function<void()> body) { push({std::move(body), false, nullptr}); }

  /// Queues a task that a waiter may run. Without an `owner` it must not block.
  void push_portable(std::function<void()> body, const void* owner = nullptr) {
    push({std::move(body), true, owner});
  }

  position end() const { return queued_; }
  bool has_passed(position point) const { return completed_ >= point; }
  /// Whether the position has passed, and no task before it has thrown.
  bool has_succeeded(position point) const { return has_passed(point) && point < failed_at_; }

  /// Has the thread start on what is queued without waiting for its next poll.
  void wake() { filled_.notify_one(); }

  /// Runs the portable tasks at the front of the queue, for a caller that is about to wait. With an
  /// `owner`, it leaves other owners' tasks to the thread, since the caller's abort cannot end
  /// those.
  void help(const void* owner = nullptr) {
    const auto last = end();
    if (has_passed(last)) return;
    std::unique_lock lock{mutex_};
    if (flushes_subnormals() != thread_flushes_subnormals_) return wake();
    if (last_portable_ > completed_) polls_left_ = polls_after_help;
    ++helpers_;
    while (!has_passed(last) && tasks_.front().suits(owner)) {
      is_running_ ? await_once(lock, completed_ + 1) : run_next(lock);
    }
    --helpers_;
    if (can_start()) wake();
  }

  /// Blocks until the position has passed, and throws the first failure before it.
  void await(position point) {
    if (has_succeeded(point)) return;
    std::unique_lock lock{mutex_};
    while (!has_passed(point)) await_once(lock, point);
    if (point >= failed_at_) std::rethrow_exception(failure_);
  }

  /// Ends the thread once all tasks have run.
  void close() {
    std::unique_lock lock{mutex_};
    is_closed_ = true;
    lock.unlock();
    wake();
    if (thread_.joinable()) thread_.join();
  }

 private:
  static constexpr position never = std::numeric_limits<position>::max();
  static constexpr std::chrono::microseconds poll_interval{250};
  static constexpr int polls_after_help = 4;

  struct task {
    std::function<void()> body;
    bool is_portable;
    const void* owner;

    bool suits(const void* waiter) const {
      return is_portable && (waiter == nullptr || owner == nullptr || owner == waiter);
    }
  };

  /// A sum must have the same bits whichever thread adds it, and each has a floating-point mode.
  static bool flushes_subnormals() {
    const volatile float smallest = std::numeric_limits<float>::denorm_min();
    return smallest + smallest == 0;
  }

  void push(task next) {
    std::unique_lock lock{mutex_};
    if (!thread_.joinable()) {
      thread_flushes_subnormals_ = flushes_subnormals();
      thread_ = start_thread("stint-stream", [this] { serve(); });
    }
    const bool can_await_poll = next.is_portable && is_polling_;
    if (next.is_portable) last_portable_ = queued_ + 1;
    tasks_.push_back(std::move(next));
    ++queued_;
    lock.unlock();
    if (!can_await_poll) wake();
  }

  /// Whether the thread should start a task. A helper has the first choice.
  bool can_start() const { return !is_running_ && helpers_ == 0 && !tasks_.empty(); }

  void await_once(std::unique_lock<std::mutex>& lock, position point) {
    first_awaited_ = std::min(first_awaited_, point);
    advanced_.wait(lock);
  }

  void run_next(std::unique_lock<std::mutex>& lock) {
    auto body = std::move(tasks_.front().body);
    is_running_ = true;
    lock.unlock();
    const auto problem = exception_from(std::exchange(body, nullptr));
    lock.lock();
    is_running_ = false;
    tasks_.pop_front();
    if (problem && !failure_) {
      failure_ = problem;
      failed_at_ = completed_ + 1;
    }
    if (is_closed_) wake();
    if (++completed_ < first_awaited_) return;
    first_awaited_ = never;
    advanced_.notify_all();
  }

  void serve() {
    std::unique_lock lock{mutex_};
    while (!is_closed_ || !has_passed(end())) {
      if (can_start()) {
        run_next(lock);
        thread_flushes_subnormals_ = flushes_subnormals();
      } else if (polls_left_ > 0) {
        --polls_left_;
        is_polling_ = true;
        filled_.wait_for(lock, poll_interval);
        is_polling_ = false;
      } else {
        filled_.wait(lock);
      }
    }
  }

  std::mutex mutex_;
  std::condition_variable filled_;
  std::condition_variable advanced_;
  std::deque<task> tasks_;  ///< The first may be running.
  std::atomic<position> queued_ = 0;
  std::atomic<position> completed_ = 0;
  std::atomic<position> failed_at_ = never;
  position last_portable_ = 0;
  position first_awaited_ = never;
  std::exception_ptr failure_;
  int helpers_ = 0;
  int polls_left_ = 0;
  bool is_polling_ = false;
  bool is_running_ = false;
  bool is_closed_ = false;
  bool thread_flushes_subnormals_ = false;
  std::thread thread_;
};

}  // namespace stint::detail
