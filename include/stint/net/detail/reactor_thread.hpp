#pragma once

#include <functional>
#include <thread>
#include <utility>  // Boost 1.74 uses std::exchange without including this.

#include <boost/asio/executor_work_guard.hpp>
#include <boost/asio/io_context.hpp>
#include <boost/asio/post.hpp>

#include <stint/core/detail/serial_executor.hpp>

namespace stint::detail {

/// Asio's event loop on a thread of its own, which runs one or more `transport`s. Stop it before
/// the objects that run on it are destroyed, and destroy it after them.
class reactor_thread {
 public:
  ~reactor_thread() { stop(); }

  boost::asio::io_context& reactor() { return reactor_; }

  void start(const char* name) {
    thread_ = start_thread(name, [this] {
      const boost::asio::executor_work_guard<boost::asio::io_context::executor_type> keep_open{
          reactor_.get_executor()};
      reactor_.run();
    });
  }

  /// No handler or posted task runs after this returns.
  void stop() {
    reactor_.stop();
    if (thread_.joinable()) thread_.join();
  }

  /// Queues a task for the loop's thread. Any thread may call.
  void post(std::function<void()> task) { boost::asio::post(reactor_, std::move(task)); }

 private:
  boost::asio::io_context reactor_{1};
  std::thread thread_;
};

}  // namespace stint::detail
