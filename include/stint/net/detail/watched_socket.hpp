#pragma once

#include <utility>  // Boost 1.74 uses std::exchange without including this.

#include <array>
#include <boost/asio/io_context.hpp>
#include <boost/asio/posix/basic_descriptor.hpp>
#include <cstdint>
#include <functional>
#include <memory>

#include <stint/core/detail/posix.hpp>

namespace stint::detail {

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
