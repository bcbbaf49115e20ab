#pragma once

#include <sys/socket.h>

#include <cstdint>
#include <exception>
#include <functional>
#include <list>
#include <optional>
#include <string>

#include <stint/net/detail/reactor.hpp>
#include <stint/net/detail/tls.hpp>

namespace stint::detail {

/// One link of a `transport`: length-prefixed frames over a non-blocking TLS connection.
class channel {
 public:
  static constexpr std::size_t prefix_bytes = sizeof(std::uint32_t);
  /// Leaves room for the largest verdict in the view of the largest job.
  static constexpr std::uint32_t max_frame = 320U << 20U;

  /// `on_ready` should call `receive` until it yields nothing.
  channel(asio::io_context& reactor, const tls_context& context, unique_fd socket,
          tls_stream::role side, std::function<void()> on_ready)
      : socket_{reactor, std::move(socket), std::move(on_ready)},
        tls_{context, socket_.fd(), side} {
    socket_.notify_when(readiness::readable);
  }

  /// Writes what the socket takes and queues the rest. A failure shows in `receive`, after the
  /// frames that the peer sent before it died.
  void send(std::string frame) {
    const auto length = static_cast<std::uint32_t>(frame.size());
    frame.insert(0, reinterpret_cast<const char*>(&length), sizeof length);
    outgoing_.push_back(std::move(frame));
    flush();
    if (write_failure_) socket_.notify_when(readiness::writable);
  }

  /// The next whole frame, if there is one. Throws `regroup` once the connection is lost.
  std::optional<std::string> receive(std::uint32_t longest = max_frame) {
    flush();
    if (!body_) {
      if (!fill({reinterpret_cast<char*>(&length_), sizeof length_})) return std::nullopt;
      if (length_ > longest) throw malformed{"oversized frame"};
      body_.emplace(length_, '\0');
    }
    if (!fill(*body_)) return std::nullopt;
    return std::exchange(body_, std::nullopt);
  }

  /// Makes `receive` fail once it has delivered what has already arrived.
  void shut_down() { ::shutdown(socket_.fd(), SHUT_RDWR); }

 private:
  bool fill(std::span<char> target) try {
    while (filled_ < target.size()) {
      const auto got = tls_.read_some(target.subspan(filled_));
      if (got == 0) {
        if (write_failure_) throw regroup{"a write failed"};
        if (tls_.wants_to_write()) socket_.notify_when(readiness::writable);
        socket_.notify_when(readiness::readable);
        flush();  // The read may have completed the handshake.
        return false;
      }
      filled_ += got;
    }
    filled_ = 0;
    return true;
  } catch (const regroup&) {
    std::rethrow_exception(write_failure_ ? write_failure_ : std::current_exception());
  }

  void flush() try {
    while (!outgoing_.empty() && !write_failure_) {
      const auto written = tls_.write_some(std::string_view{outgoing_.front()}.substr(sent_));
      if (written == 0) {
        if (tls_.wants_to_write()) socket_.notify_when(readiness::writable);
        return;
      }
      sent_ += written;
      if (sent_ < outgoing_.front().size()) continue;
      outgoing_.pop_front();
      sent_ = 0;
    }
  } catch (const regroup&) {
    write_failure_ = std::current_exception();
  }

  watched_socket socket_;
  tls_stream tls_;

  std::list<std::string> outgoing_;
  std::size_t sent_ = 0;
  std::exception_ptr write_failure_;

  std::uint32_t length_ = 0;
  std::optional<std::string> body_;
  std::size_t filled_ = 0;
};

}  // namespace stint::detail
