#pragma once

#include <sys/socket.h>

#include <cstring>
#include <vector>

#include <stint/comm/detail/host/pipe.hpp>
#include <stint/net/detail/reactor.hpp>

namespace stint::detail {

/// The writing end of a pipe between hosts. It sends the handshake ahead of the first data.
class tcp_writer final : public pipe_writer {
 public:
  tcp_writer(asio::io_context& reactor, unique_fd socket, std::span<const std::byte> handshake)
      : socket_{reactor, std::move(socket)}, handshake_{handshake.begin(), handshake.end()} {}

  std::size_t write_some(std::span<const std::byte> bytes, bool more_follows) override {
    if (handshake_sent_ < handshake_.size()) {
      handshake_sent_ += transmit(std::span{handshake_}.subspan(handshake_sent_), true);
    }
    return handshake_sent_ < handshake_.size() ? 0 : transmit(bytes, more_follows);
  }

  void request_wakeup() override { socket_.notify_when(readiness::writable); }

 private:
  std::size_t transmit(std::span<const std::byte> bytes, bool more_follows) {
    const int flags = more_follows ? MSG_NOSIGNAL | MSG_MORE : MSG_NOSIGNAL;
    const auto sent = ::send(socket_.fd(), bytes.data(), bytes.size(), flags);
    if (sent < 0 && !would_block()) throw regroup{errno_text()};
    return sent < 0 ? 0 : static_cast<std::size_t>(sent);
  }

  watched_socket socket_;
  std::vector<std::byte> handshake_;
  std::size_t handshake_sent_ = 0;
};

/// The reading end of a pipe between hosts. `peek` receives into a buffer of the reader's own.
class tcp_reader final : public pipe_reader {
 public:
  explicit tcp_reader(watched_socket socket) : socket_{std::move(socket)} {}

  std::size_t read_some(std::span<std::byte> into) override {
    const auto got = ::recv(socket_.fd(), into.data(), into.size(), 0);
    if (got > 0) return static_cast<std::size_t>(got);
    if (got < 0 && would_block()) return 0;
    throw regroup{got == 0 ? "connection closed" : errno_text()};
  }

  std::span<const std::byte> peek(std::size_t limit) override {
    buffered_ += read_some({buffer_.get() + buffered_, limit - buffered_});
    return {buffer_.get(), buffered_};
  }

  /// At most part of one element stays behind.
  void consume(std::size_t bytes) override {
    buffered_ -= bytes;
    std::memmove(buffer_.get(), buffer_.get() + bytes, buffered_);
  }

  void request_wakeup() override { socket_.notify_when(readiness::readable); }

 private:
  watched_socket socket_;
  std::shared_ptr<std::byte> buffer_ = map_pages(max_transfer_bytes);
  std::size_t buffered_ = 0;
};

}  // namespace stint::detail
