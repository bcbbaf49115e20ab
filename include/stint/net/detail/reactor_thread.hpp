#pragma once

#include <functional>
#include <thread>
#include <utility>  // Boost 1.74 uses std::exchange without including this.

#include <boost/asio/executor_work_guard.hpp>
#include <boost/asio/io_context.hpp>
#include <boost/asio/post.hpp>

#include <stint/core/detail/serial_executor.hpp>

namespace stint::detail {

/// Asio's reactor on a thread of its own. It must be stopped before what runs on it is destroyed,
/// and be destroyed after.
class reactor_thread {
 public:
  reactor_thread() = default;
  reactor_thread(const reactor_thread&) = delete;
  reactor_thread& operator=(const reactor_thread&) = delete;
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

  /// Any thread may call.
  void post(std::function<void()> task) { boost::asio::post(reactor_, std::move(task)); }

 private:
  boost::asio::io_context reactor_{1};
  std::thread thread_;
};

}  // namespace stint::detail
