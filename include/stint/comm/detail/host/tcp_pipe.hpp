#pragma once

#include <sys/socket.h>

#include <cstring>
#include <string>
#include <vector>

#include <stint/comm/detail/host/pipe.hpp>
#include <stint/net/detail/watched_socket.hpp>

namespace stint::detail {

class tcp_writer final : public pipe_writer {
 public:
  tcp_writer(asio::io_context& reactor, unique_fd socket, std::span<const std::byte> greeting)
      : socket_{reactor, std::move(socket)}, greeting_{greeting.begin(), greeting.end()} {}

  std::size_t write_some(std::span<const std::byte> bytes, bool more_follows) override {
    if (greeted_ < greeting_.size()) {
      greeted_ += transmit(std::span{greeting_}.subspan(greeted_), true);
    }
    return greeted_ < greeting_.size() ? 0 : transmit(bytes, more_follows);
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
  std::vector<std::byte> greeting_;
  std::size_t greeted_ = 0;
};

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
    held_ += read_some({landing_.get() + held_, limit - held_});
    return {landing_.get(), held_};
  }

  /// At most part of one element stays behind.
  void consume(std::size_t bytes) override {
    held_ -= bytes;
    std::memmove(landing_.get(), landing_.get() + bytes, held_);
  }

  void request_wakeup() override { socket_.notify_when(readiness::readable); }

 private:
  watched_socket socket_;
  std::shared_ptr<std::byte> landing_ = map_pages(turn_bytes);
  std::size_t held_ = 0;
};

}  // namespace stint::detail
