#pragma once

#include <sys/socket.h>

#include <algorithm>
#include <cstddef>
#include <cstring>
#include <span>
#include <vector>

#include <stint/net/detail/reactor.hpp>

// The pipes between the ranks of a host communicator: their interface, and TCP between hosts.
namespace stint::detail {

/// What precedes data in a pipe is padded to this. The kernel copies socket data several times
/// faster when its source and destination are aligned alike.
inline constexpr std::size_t pipe_alignment = 64;

/// The most bytes that move in one read or write, so that the next rank can start on them early.
inline constexpr std::size_t max_transfer_bytes = std::size_t{256} << 10U;

/// One end of a pipe: a one-way byte stream between two ranks of a host communicator. No call
/// blocks. A call that can do nothing returns zero bytes, or throws `regroup` if the peer is gone.
class pipe_end {
 public:
  virtual ~pipe_end() = default;

  /// With `more_follows`, the bytes may be held back until the next write.
  virtual std::size_t write_some(std::span<const std::byte> bytes, bool more_follows) = 0;
  /// A write of bytes that the reader will not `peek` at. They must stay as they are, and begin the
  /// next call's, until they have been counted as written.
  virtual std::size_t offer_some(std::span<const std::byte> bytes) {
    return write_some(bytes, false);
  }
  virtual std::size_t read_some(std::span<std::byte> into) = 0;
  /// Up to `limit` bytes, at most `max_transfer_bytes`, in place, so that they can be reduced
  /// without a copy.
  virtual std::span<const std::byte> peek(std::size_t limit) = 0;
  virtual void consume(std::size_t bytes) = 0;
  /// Asks the reactor to wake when this end can move. The caller then tries once more before it
  /// sleeps, since the peer may have moved just before.
  virtual void request_wakeup() = 0;
};

/// Either end of a pipe between hosts. `peek` receives into a buffer of the reader's own.
class tcp_pipe final : public pipe_end {
 public:
  /// Only the writing end has a `handshake`, which it sends ahead of the first data.
  explicit tcp_pipe(watched_socket socket, std::span<const std::byte> handshake = {})
      : socket_{std::move(socket)},
        handshake_{handshake.begin(), handshake.end()},
        buffer_{map_pages(handshake.empty() ? max_transfer_bytes : 0)} {}

  std::size_t write_some(std::span<const std::byte> bytes, bool more_follows) override {
    if (handshake_sent_ < handshake_.size()) {
      handshake_sent_ += transmit(std::span{handshake_}.subspan(handshake_sent_), true);
    }
    return handshake_sent_ < handshake_.size() ? 0 : transmit(bytes, more_follows);
  }

  std::size_t read_some(std::span<std::byte> into) override {
    const auto got =
        ::recv(socket_.fd(), into.data(), std::min(into.size(), max_transfer_bytes), 0);
    if (got == 0) throw regroup{"connection closed"};
    return bytes_moved(got);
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

  void request_wakeup() override {
    socket_.notify_when(handshake_.empty() ? readiness::readable : readiness::writable);
  }

 private:
  static std::size_t bytes_moved(ssize_t result) {
    if (result < 0 && !would_block()) throw regroup{errno_text()};
    return result < 0 ? 0 : static_cast<std::size_t>(result);
  }

  std::size_t transmit(std::span<const std::byte> bytes, bool more_follows) {
    const int flags = more_follows ? MSG_NOSIGNAL | MSG_MORE : MSG_NOSIGNAL;
    return bytes_moved(
        ::send(socket_.fd(), bytes.data(), std::min(bytes.size(), max_transfer_bytes), flags));
  }

  watched_socket socket_;
  std::vector<std::byte> handshake_;
  std::size_t handshake_sent_ = 0;
  std::shared_ptr<std::byte> buffer_;
  std::size_t buffered_ = 0;
};

}  // namespace stint::detail
