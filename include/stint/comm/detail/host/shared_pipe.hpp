#pragma once

#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/uio.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>

#include <stint/comm/detail/host/pipe.hpp>

namespace stint::detail {

/// Either end of a pipe within a host: a ring buffer that two processes share.
///
/// The memory has no name, so it cannot outlive them. Beside it runs a Unix socket, on which one
/// end wakes the other and which closes when either process dies.
///
/// The ring costs two copies. So where the kernel lets the reader read the writer's memory, large
/// data is *offered* in place, and the reader copies it once. Either end may withdraw what is left
/// of an offer, which then goes through the ring.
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
    auto* shared = reinterpret_cast<shared_state*>(pages_.get() + 2 * capacity);
    mine_ = &shared->ends[writing ? 0 : 1];
    theirs_ = &shared->ends[writing ? 1 : 0];
    offer_ = &shared->offer;
    limit_ = initial_room_ = writing ? capacity : 0;
    if (!writing) accept_offers();
  }

  shared_pipe(const shared_pipe&) = delete;
  shared_pipe& operator=(const shared_pipe&) = delete;

  /// The writer's memory is about to be reused, so a copy that is under way must not count.
  ~shared_pipe() override {
    if (offered_ > 0) offer_->left.fetch_or(withdrawn);
  }

  std::size_t write_some(std::span<const std::byte> bytes, bool more_follows) override {
    const auto room = available(std::min(bytes.size(), max_transfer_bytes));
    std::memcpy(room.data(), bytes.data(), room.size());
    position_ += room.size();
    if (!more_follows || room.size() < bytes.size()) publish();
    return room.size();
  }

  std::size_t offer_some(std::span<const std::byte> bytes) override {
    if (offered_ == 0 && can_offer(bytes.size())) {
      offer_->end = reinterpret_cast<std::uintptr_t>(bytes.data() + bytes.size());
      mine_->position.store(position_);
      offer_->left.store(offered_ = bytes.size());
      wake_peer();
    }
    const auto taken = offered_ > 0 ? collect_offer() : 0;
    return taken > 0 || offered_ > 0 ? taken : write_some(bytes, false);
  }

  std::size_t read_some(std::span<std::byte> into) override {
    const auto left = offer_->left.load();  // First, since what is in the ring precedes an offer.
    const auto bytes = available(std::min(into.size(), max_transfer_bytes));
    if (bytes.empty()) return left > 0 && left < withdrawn ? take_offer(into, left) : 0;
    std::memcpy(into.data(), bytes.data(), bytes.size());
    consume(bytes.size());
    return bytes.size();
  }

  std::span<const std::byte> peek(std::size_t limit) override { return available(limit); }

  void consume(std::size_t bytes) override {
    position_ += bytes;
    publish();
  }

  void request_wakeup() override {
    std::array<char, 64> wakeups{};
    const auto got = ::recv(socket_.fd(), wakeups.data(), wakeups.size(), 0);
    if (got == 0 || (got < 0 && !would_block())) peer_gone_ = true;
    mine_->asleep.store(true);
    socket_.notify_when(readiness::readable);
    // A send that the ring can hold does not wait for a late reader.
    if (offered_ > 0 && available(offered_).size() == offered_) offer_->left.fetch_or(withdrawn);
  }

 private:
  static constexpr std::size_t capacity = std::size_t{1} << 20U;
  static constexpr std::size_t largest_element = 8;
  /// Below this, the system call costs more than the second copy.
  static constexpr std::size_t least_offer = std::size_t{128} << 10U;
  static constexpr std::uint64_t withdrawn = std::uint64_t{1} << 63U;
  static_assert(std::atomic<std::uint64_t>::is_always_lock_free);

  struct end_state {
    alignas(128) std::atomic<std::uint64_t> position;
    alignas(128) std::atomic<bool> asleep;
  };

  struct alignas(128) offer_state {
    std::atomic<bool> is_accepted;
    std::atomic<std::uintptr_t> end;  ///< An address of the writer's.
    std::atomic<std::uint64_t> left;  ///< The bytes before `end`, and the flag `withdrawn`.
  };

  struct shared_state {
    std::array<end_state, 2> ends;
    offer_state offer;
  };

  /// The room to write, or the bytes to read. It looks at the peer's position only if it must.
  std::span<std::byte> available(std::size_t wanted) {
    if (limit_ - position_ < wanted) limit_ = theirs_->position.load() + initial_room_;
    const auto bytes = limit_ - position_;
    if (bytes < std::min(wanted, largest_element) && peer_gone_) throw regroup{"connection closed"};
    return {pages_.get() + position_ % capacity, std::min<std::size_t>(bytes, wanted)};
  }

  void publish() {
    if (mine_->position.load(std::memory_order_relaxed) == position_) return;
    mine_->position.store(position_);
    wake_peer();
  }

  /// The store before this is sequentially consistent, like the flag: of that store and the peer's
  /// request for a wake-up, at least one sees the other.
  void wake_peer() {
    if (theirs_->asleep.load() && theirs_->asleep.exchange(false)) {
      ::send(socket_.fd(), "!", 1, MSG_NOSIGNAL);
    }
  }

  /// A writer in a namespace whose processes this one cannot see has the id 0.
  void accept_offers() {
    ucred writer{};
    socklen_t size = sizeof writer;
    ::getsockopt(socket_.fd(), SOL_SOCKET, SO_PEERCRED, &writer, &size);
    writer_pid_ = writer.pid;
    offer_->is_accepted = writer_pid_ > 0;
  }

  /// After a withdrawal the reader must have read on in the ring. Otherwise it could still be
  /// copying from the old offer, and take a new one for that.
  bool can_offer(std::size_t bytes) const {
    return bytes >= least_offer && offer_->is_accepted && theirs_->position >= next_offer_at_;
  }

  /// The bytes that the reader has taken since the last call.
  std::size_t collect_offer() {
    const auto state = offer_->left.load();
    const auto left = state & ~withdrawn;
    const auto taken = offered_ - left;
    if (state > withdrawn) next_offer_at_ = position_ + 1;
    if (state == offered_ && peer_gone_) throw regroup{"connection closed"};
    offered_ = state == left ? left : 0;
    return taken;
  }

  /// If the kernel refuses, as under a ptrace policy, the ring serves from then on.
  std::size_t take_offer(std::span<std::byte> into, std::uint64_t left) {
    const auto bytes = std::min<std::size_t>(into.size(), left);
    const iovec local{into.data(), bytes};
    // NOLINTNEXTLINE(performance-no-int-to-ptr): only the kernel follows it.
    const iovec remote{reinterpret_cast<void*>(offer_->end - left), bytes};
    const bool is_copied =
        ::process_vm_readv(writer_pid_, &local, 1, &remote, 1, 0) == static_cast<ssize_t>(bytes);
    if (!is_copied && offer_->left == left) offer_->is_accepted = false;
    const bool was_valid =
        offer_->left.compare_exchange_strong(left, is_copied ? left - bytes : left | withdrawn);
    wake_peer();
    return is_copied && was_valid ? bytes : 0;
  }

  std::shared_ptr<std::byte> pages_;
  watched_socket socket_;
  end_state* mine_ = nullptr;
  end_state* theirs_ = nullptr;
  offer_state* offer_ = nullptr;
  std::size_t initial_room_ = 0;
  std::uint64_t position_ = 0;  ///< Ahead of the published one while more is to follow.
  std::uint64_t limit_ = 0;     ///< How far this end may go, as it last saw.
  std::size_t offered_ = 0;     ///< What was left of the writer's offer when it last looked.
  std::uint64_t next_offer_at_ = 0;
  pid_t writer_pid_ = 0;
  bool peer_gone_ = false;
};

}  // namespace stint::detail
