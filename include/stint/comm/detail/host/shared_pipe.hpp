#pragma once

#include <sys/mman.h>
#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cstring>

#include <stint/comm/detail/host/pipe.hpp>
#include <stint/net/detail/reactor.hpp>

namespace stint::detail {

/// Either end of a pipe within a host: a ring buffer that two processes share.
///
/// The memory has no name, so it cannot outlive them. Beside it runs a Unix socket, on which one
/// end wakes the other and which closes when either process dies.
class shared_pipe final : public pipe_writer, public pipe_reader {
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

}  // namespace stint::detail
