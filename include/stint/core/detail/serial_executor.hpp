#pragma once

#include <pthread.h>

#include <condition_variable>
#include <csignal>
#include <functional>
#include <list>
#include <memory>
#include <mutex>
#include <thread>
#include <utility>

#include <stint/core/detail/posix.hpp>
#include <stint/core/time.hpp>

namespace stint::detail {

/// The signal by which a dump asks a thread for its stack.
inline int stack_signal() { return SIGRTMAX - 3; }

/// Starts a thread that takes none of the application's signals, and that SIGPIPE and SIGXFSZ
/// cannot end the process from.
template <class Thread = std::thread>
Thread start_thread(const char* name, std::function<void()> body) {
  sigset_t blocked;
  sigset_t previous;
  sigfillset(&blocked);
  for (const int crash : {SIGSEGV, SIGBUS, SIGFPE, SIGILL}) sigdelset(&blocked, crash);
  sigdelset(&blocked, stack_signal());
  ::pthread_sigmask(SIG_SETMASK, &blocked, &previous);
  const scope_exit unblock{[&] { ::pthread_sigmask(SIG_SETMASK, &previous, nullptr); }};
  return Thread{[name, body = std::move(body)] {
    ::pthread_setname_np(::pthread_self(), name);
    body();
  }};
}

/// Runs tasks in order on a thread of its own, which the first task starts. Tasks must not throw.
///
/// The destructor waits for them only as long as `exit_timeout`, then abandons the thread: a store
/// call may never return. So a task must own all that it touches.
class serial_executor {
 public:
  explicit serial_executor(const char* name, seconds exit_timeout = seconds{5})
      : name_{name}, exit_timeout_{exit_timeout} {}

  serial_executor(const serial_executor&) = delete;
  serial_executor& operator=(const serial_executor&) = delete;

  ~serial_executor() {
    if (!thread_.joinable()) return;
    const bool idle = drain(exit_timeout_);
    {
      const std::scoped_lock lock{queue_->mutex};
      queue_->closed = true;
    }
    queue_->filled.notify_one();
    idle ? thread_.join() : thread_.detach();
  }

  void post(std::function<void()> task) {
    {
      const std::scoped_lock lock{queue_->mutex};
      if (!thread_.joinable()) thread_ = start_thread(name_, [queue = queue_] { serve(*queue); });
      queue_->tasks.push_back(std::move(task));
      ++queue_->unfinished;
    }
    queue_->filled.notify_one();
  }

  std::size_t backlog() const {
    const std::scoped_lock lock{queue_->mutex};
    return queue_->unfinished;
  }

  /// Whether every task finished in time.
  bool drain(seconds timeout) const {
    std::unique_lock lock{queue_->mutex};
    return queue_->emptied.wait_until(lock, deadline_after(timeout),
                                      [&] { return queue_->unfinished == 0; });
  }

 private:
  struct task_queue {
    std::mutex mutex;
    std::condition_variable filled;
    std::condition_variable emptied;
    std::list<std::function<void()>> tasks;
    std::size_t unfinished = 0;
    bool closed = false;
  };

  static void serve(task_queue& queue) {
    std::unique_lock lock{queue.mutex};
    while (true) {
      queue.filled.wait(lock, [&] { return queue.closed || !queue.tasks.empty(); });
      if (queue.closed) return;
      auto task = std::move(queue.tasks.front());
      queue.tasks.pop_front();
      lock.unlock();
      std::exchange(task, nullptr)();
      lock.lock();
      if (--queue.unfinished == 0) queue.emptied.notify_all();
    }
  }

  std::shared_ptr<task_queue> queue_ = std::make_shared<task_queue>();
  const char* name_;
  seconds exit_timeout_;
  std::thread thread_;
};

}  // namespace stint::detail
