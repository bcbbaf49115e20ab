#pragma once

#include <sys/mman.h>
#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cstddef>
#include <cstring>
#include <span>
#include <vector>

#include <stint/net/detail/reactor.hpp>

// The pipes between the ranks of a host communicator: their interface, shared memory within a host,
// and TCP between hosts.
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
  virtual std::size_t read_some(std::span<std::byte> into) = 0;
  /// Up to `limit` bytes, at most `max_transfer_bytes`, in place, so that they can be reduced
  /// without a copy.
  virtual std::span<const std::byte> peek(std::size_t limit) = 0;
  virtual void consume(std::size_t bytes) = 0;
  /// Asks the reactor to wake when this end can move. The caller then tries once more before it
  /// sleeps, since the peer may have moved just before.
  virtual void request_wakeup() = 0;
};

/// Either end of a pipe within a host: a ring buffer that two processes share.
///
/// The memory has no name, so it cannot outlive them. Beside it runs a Unix socket, on which one
/// end wakes the other and which closes when either process dies.
class shared_pipe final : public pipe_end {
 public:
  static unique_fd make_memory() {
    unique_fd memory{::memfd_create("stint-ring", MFD_CLOEXEC)};
    if (!memory || ::ftruncate(memory.get(), static_cast<off_t>(capacity + page_size())) != 0) {
      throw error{"cannot make shared memory: " + errno_text()};
    }
    return memory;
  }

  /// The data is mapped twice in a row, so that no span has to wrap.
  shared_pipe(const unique_fd& memory, watched_socket socket, bool writing)
      : pages_{map_pages(2 * capacity + page_size(), PROT_NONE)}, socket_{std::move(socket)} {
    const auto map = [&](std::size_t at, std::size_t bytes) {
      if (::mmap(pages_.get() + at, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED,
                 memory.get(), 0) == MAP_FAILED) {
        throw error{"cannot map shared memory: " + errno_text()};
      }
    };
    map(0, capacity);
    map(capacity, capacity + page_size());
    auto* ends = reinterpret_cast<end_state*>(pages_.get() + 2 * capacity);
    mine_ = &ends[writing ? 0 : 1];
    theirs_ = &ends[writing ? 1 : 0];
    initial_room_ = writing ? capacity : 0;
  }

  std::size_t write_some(std::span<const std::byte> bytes, bool /*more_follows*/) override {
    const auto room = available(bytes.size());
    std::memcpy(room.data(), bytes.data(), room.size());
    consume(room.size());
    return room.size();
  }

  std::size_t read_some(std::span<std::byte> into) override {
    const auto bytes = available(into.size());
    std::memcpy(into.data(), bytes.data(), bytes.size());
    consume(bytes.size());
    return bytes.size();
  }

  std::span<const std::byte> peek(std::size_t limit) override { return available(limit); }

  void consume(std::size_t bytes) override {
    if (bytes == 0) return;
    // Sequentially consistent, like the flag: of this store and the peer's request for a wake-up,
    // at least one sees the other.
    mine_->position.fetch_add(bytes);
    if (theirs_->asleep.load() && theirs_->asleep.exchange(false)) {
      ::send(socket_.fd(), "!", 1, MSG_NOSIGNAL);
    }
  }

  void request_wakeup() override {
    std::array<char, 64> wakeups{};
    const auto got = ::recv(socket_.fd(), wakeups.data(), wakeups.size(), 0);
    if (got == 0 || (got < 0 && !would_block())) peer_gone_ = true;
    mine_->asleep.store(true);
    socket_.notify_when(readiness::readable);
  }

 private:
  static constexpr std::size_t capacity = std::size_t{1} << 20U;
  static constexpr std::size_t largest_element = 8;
  static_assert(std::atomic<std::uint64_t>::is_always_lock_free);

  struct alignas(128) end_state {
    std::atomic<std::uint64_t> position;
    std::atomic<bool> asleep;
  };

  /// The room to write, or the bytes to read.
  std::span<std::byte> available(std::size_t limit) const {
    const auto position = mine_->position.load(std::memory_order_relaxed);
    const auto bytes = theirs_->position.load() + initial_room_ - position;
    if (bytes < std::min(limit, largest_element) && peer_gone_) throw regroup{"connection closed"};
    return {pages_.get() + position % capacity, std::min<std::size_t>(bytes, limit)};
  }

  std::shared_ptr<std::byte> pages_;
  watched_socket socket_;
  end_state* mine_ = nullptr;
  end_state* theirs_ = nullptr;
  std::size_t initial_room_ = 0;
  bool peer_gone_ = false;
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
    const auto got = ::recv(socket_.fd(), into.data(), into.size(), 0);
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
    return bytes_moved(::send(socket_.fd(), bytes.data(), bytes.size(), flags));
  }

  watched_socket socket_;
  std::vector<std::byte> handshake_;
  std::size_t handshake_sent_ = 0;
  std::shared_ptr<std::byte> buffer_;
  std::size_t buffered_ = 0;
};

}  // namespace stint::detail
