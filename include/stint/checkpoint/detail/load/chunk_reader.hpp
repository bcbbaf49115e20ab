#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstring>
#include <functional>
#include <memory>
#include <span>
#include <utility>
#include <vector>

#include <stint/core/detail/block.hpp>
#include <stint/core/detail/posix.hpp>
#include <stint/core/detail/thread_pool.hpp>
#include <stint/device/detail/copier.hpp>

namespace stint::detail {

/// Pieces are checksummed, and so read, in chunks of this size. It is part of the format.
inline constexpr std::size_t chunk_bytes = std::size_t{4} << 20U;

constexpr std::size_t chunks_in(std::size_t bytes) {
  return (bytes + chunk_bytes - 1) / chunk_bytes;
}

constexpr std::size_t size_of_chunk(std::size_t index, std::size_t piece_bytes) {
  return std::min(chunk_bytes, piece_bytes - index * chunk_bytes);
}

/// A piece that a restore can read: from a file, from another rank, or in this process already.
struct source {
  const piece* part;
  /// Fills `into` with verified bytes, or throws. Empty if the piece is this process's own.
  std::function<void(std::size_t chunk, std::span<std::byte> into)> read_chunk;
  int donor = -1;         ///< The other rank that has it in memory, if one does.
  std::size_t index = 0;  ///< Among the donor's blocks.
};

/// Whether chunks are read ahead on several threads, which the sources must then allow.
enum class read_ahead : std::uint8_t { off, on };

struct chunk_id {
  const source* from = nullptr;
  std::size_t number = 0;

  bool operator==(const chunk_id&) const = default;
};

struct planned_chunk : chunk_id {
  std::byte* target = nullptr;  ///< If all of it goes to one place in host memory.
};

/// Moves the bytes of a `restore_plan` from its sources to its blocks. Chunks pass through a ring
/// in host memory, so that some are read and verified while the device still copies earlier ones.
class chunk_reader {
 public:
  /// `copy` will need the chunks in this `order`. `device` may be null if all targets are on the
  /// host.
  chunk_reader(copier* device, std::vector<planned_chunk> order, read_ahead mode)
      : device_{device},
        order_{std::move(order)},
        window_{mode == read_ahead::on ? slots - 1 : 1},
        readers_{"stint-restore", mode == read_ahead::on ? window_ : 0,
                 [this](std::size_t index) { fill(index); }} {
    for (auto& each : ring_) each.emptied = device != nullptr ? device->make_mark() : nullptr;
    // A new process takes as long to get the ring's pages as to copy several times their size.
    if (std::ranges::all_of(order_, [](const auto& each) { return each.target != nullptr; }))
      return;
    if (device == nullptr) own_ring_ = map_pages(slots * chunk_bytes);
    auto* ring = device != nullptr ? device->bounce_buffer(slots * chunk_bytes) : own_ring_.get();
    for (auto& each : ring_) each.bytes = std::exchange(ring, ring + chunk_bytes);
  }

  void copy(const source& from, std::size_t offset, std::span<std::byte> to, bool to_host) {
    while (!to.empty()) {
      const auto* bytes = load({&from, offset / chunk_bytes}) + offset % chunk_bytes;
      const auto count = std::min(to.size(), chunk_bytes - offset % chunk_bytes);
      if (bytes != to.data() && to_host) std::memcpy(to.data(), bytes, count);
      if (bytes != to.data() && !to_host) device_->enqueue(to.data(), bytes, count);
      offset += count;
      to = to.subspan(count);
    }
  }

  /// Returns once nothing more will be written to any target.
  void synchronize() const {
    if (device_ != nullptr) device_->synchronize();
  }

 private:
  static constexpr std::size_t slots = 6;

  struct slot {
    std::byte* bytes = nullptr;
    std::unique_ptr<copier::mark> emptied;
  };

  slot& slot_of(std::size_t index) { return ring_[index % slots]; }

  std::byte* place_of(std::size_t index) {
    return order_[index].target != nullptr ? order_[index].target : slot_of(index).bytes;
  }

  const std::byte* load(chunk_id wanted) {
    if (taken_ > 0 && order_[taken_ - 1] == wanted) return place_of(taken_ - 1);
    if (taken_ > 0 && device_ != nullptr) slot_of(taken_ - 1).emptied->place();
    start_reads();
    readers_.await(taken_);
    return place_of(taken_++);
  }

  /// Lets the readers start on as many chunks as the ring allows. A chunk that needs no slot does
  /// not wait for earlier chunks, or the threads would all decrypt at once while the disk idles.
  void start_reads() {
    for (; released_ < order_.size(); ++released_) {
      if (order_[released_].target == nullptr) {
        if (released_ >= taken_ + window_) return;
        if (device_ != nullptr) slot_of(released_).emptied->await();
      }
      readers_.release();
    }
  }

  void fill(std::size_t index) {
    const auto& chunk = order_[index];
    const auto size = size_of_chunk(chunk.number, chunk.from->part->bytes());
    chunk.from->read_chunk(chunk.number, {place_of(index), size});
  }

  copier* device_;
  std::vector<planned_chunk> order_;
  std::size_t window_;
  std::shared_ptr<std::byte> own_ring_;
  std::size_t released_ = 0;
  std::size_t taken_ = 0;
  std::array<slot, slots> ring_;
  thread_pool readers_;  // Last, so that its threads end before the memory is freed.
};

}  // namespace stint::detail
