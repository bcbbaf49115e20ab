#pragma once

#include <utility>  // Boost 1.74 uses std::exchange without including this.

#include <array>
#include <boost/asio/executor_work_guard.hpp>
#include <boost/asio/io_context.hpp>
#include <boost/asio/posix/basic_descriptor.hpp>
#include <boost/asio/post.hpp>
#include <cstdint>
#include <functional>
#include <memory>
#include <thread>

#include <stint/core/detail/posix.hpp>
#include <stint/core/detail/serial_executor.hpp>

// Asio's event loop, and the sockets that it watches.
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

namespace asio = boost::asio;

enum class readiness : std::uint8_t { readable, writable };

/// Owns a non-blocking socket, and calls back from Asio's reactor when the socket is ready.
class watched_socket {
 public:
  /// `on_ready` runs on the reactor, and never after this object is gone.
  watched_socket(asio::io_context& reactor, unique_fd socket, std::function<void()> on_ready = {})
      : fd_{socket.get()},
        descriptor_{reactor.get_executor(), socket.release()},
        watch_{std::make_shared<watch>(watch{std::move(on_ready)})} {}

  int fd() const { return fd_; }

  /// Asks for one notification. Asking again before it comes changes nothing.
  void notify_when(readiness wanted) {
    const auto side = static_cast<std::size_t>(wanted);
    if (std::exchange(watch_->armed[side], true)) return;
    descriptor_.async_wait(
        wanted == readiness::readable ? descriptor::wait_read : descriptor::wait_write,
        [side, weak = std::weak_ptr{watch_}](const boost::system::error_code& /*status*/) {
          const auto alive = weak.lock();
          if (!alive) return;
          alive->armed[side] = false;
          if (alive->on_ready) alive->on_ready();
        });
  }

 private:
  // Boost 1.74 cannot move a stream descriptor that has this executor.
  struct descriptor : asio::posix::basic_descriptor<asio::io_context::executor_type> {
    using basic_descriptor::basic_descriptor;
  };

  struct watch {
    std::function<void()> on_ready;
    std::array<bool, 2> armed{};
  };

  int fd_;
  descriptor descriptor_;
  std::shared_ptr<watch> watch_;
};

}  // namespace stint::detail
