#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <memory>
#include <span>
#include <utility>
#include <vector>

#include <stint/checkpoint/detail/load/source.hpp>
#include <stint/core/detail/posix.hpp>
#include <stint/core/detail/thread_pool.hpp>
#include <stint/device/detail/copier.hpp>

namespace stint::detail {

/// Whether chunks are read ahead on several threads, which the readers must then allow.
enum class read_ahead : std::uint8_t { off, on };

/// The chunks that a restore needs, in order. Small ones from one reader are joined into *batches*
/// of up to a chunk's size, so that the number of requests follows the bytes and not the tensors.
struct read_schedule {
  /// From this size on, a request of its own costs less than one more copy.
  static constexpr std::size_t direct_bytes = chunk_bytes / 4;

  struct batch {
    std::size_t first = 0;
    std::size_t count = 0;
    std::size_t bytes = 0;
    std::byte* target = nullptr;  ///< If it is read straight into its place.
  };

  std::vector<chunk_id> chunks;
  std::vector<batch> batches;

  /// `target` is set if all of the chunk goes to one place in host memory.
  void add(const chunk_id& chunk, std::byte* target) {
    if (!chunks.empty() && chunks.back() == chunk) return;
    const auto bytes = chunk.bytes();
    if (bytes < direct_bytes) target = nullptr;
    const bool joins = !chunks.empty() && chunks.back().set->reader == chunk.set->reader &&
                       target == nullptr && batches.back().target == nullptr &&
                       batches.back().bytes + bytes <= chunk_bytes;
    if (!joins) batches.push_back({.first = chunks.size(), .target = target});
    chunks.push_back(chunk);
    ++batches.back().count;
    batches.back().bytes += bytes;
  }
};

/// Moves the bytes of a `restore_plan` from its sources to its blocks. Batches pass through a ring
/// in host memory, so that some are read and verified while the device still copies earlier ones.
class chunk_reader {
 public:
  /// `copy` will need the chunks in this `order`. `device` may be null if all targets are on the
  /// host.
  chunk_reader(copier* device, read_schedule order, read_ahead mode)
      : device_{device != nullptr && !device->is_host() ? device : nullptr},
        order_{std::move(order)},
        window_{mode == read_ahead::on && order_.batches.size() > 1 ? most_slots - 1 : 1},
        ring_(std::min(window_ + 1, order_.batches.size())),
        readers_{"stint-restore", window_ > 1 ? window_ : 0,
                 [this](std::size_t index) { fill(index); }} {
    // A new process takes as long to get the ring's pages as to copy several times their size. But
    // pinned memory is dear to replace, so a device gets the most that it can need at once.
    std::size_t slot_bytes = device_ != nullptr ? chunk_bytes : 0;
    for (const auto& each : order_.batches) {
      if (each.target == nullptr) slot_bytes = std::max(slot_bytes, round_up(each.bytes, 4096));
    }
    const auto bytes = slot_bytes * (device_ != nullptr ? most_slots : ring_.size());
    if (device == nullptr) own_ring_ = map_pages(bytes);
    auto* ring = device != nullptr ? device->bounce_buffer(bytes) : own_ring_.get();
    for (auto& each : ring_) {
      each.bytes = std::exchange(ring, ring + slot_bytes);
      if (device_ != nullptr) each.emptied = device_->make_mark();
    }
  }

  void copy(const source& from, std::size_t offset, std::span<std::byte> to, bool to_host) {
    to_host = to_host || device_ == nullptr;
    while (!to.empty()) {
      const auto* bytes = load({from, offset / chunk_bytes}) + offset % chunk_bytes;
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
  static constexpr std::size_t most_slots = 6;

  struct slot {
    std::byte* bytes = nullptr;
    std::unique_ptr<copier::mark> emptied;
  };

  slot& slot_of(std::size_t batch) { return ring_[batch % ring_.size()]; }

  std::byte* place_of(std::size_t batch) {
    auto* target = order_.batches[batch].target;
    return target != nullptr ? target : slot_of(batch).bytes;
  }

  /// `wanted` is the present chunk again, or the next.
  const std::byte* load(const chunk_id& wanted) {
    const auto* present = chunks_taken_ > 0 ? &order_.chunks[chunks_taken_ - 1] : nullptr;
    if (present != nullptr && *present == wanted) return present_bytes_;
    const bool begins_batch =
        taken_ < order_.batches.size() && order_.batches[taken_].first == chunks_taken_;
    present_bytes_ =
        begins_batch || present == nullptr ? take_batch() : present_bytes_ + present->bytes();
    ++chunks_taken_;
    return present_bytes_;
  }

  const std::byte* take_batch() {
    if (taken_ > 0 && device_ != nullptr) slot_of(taken_ - 1).emptied->place();
    start_reads();
    readers_.await(taken_);
    return place_of(taken_++);
  }

  /// Lets the readers start on as many batches as the ring allows. A batch that needs no slot does
  /// not wait for earlier ones, or the threads would all decrypt at once while the disk idles.
  void start_reads() {
    for (; released_ < order_.batches.size(); ++released_) {
      if (order_.batches[released_].target == nullptr) {
        if (released_ >= taken_ + window_) return;
        if (device_ != nullptr) slot_of(released_).emptied->await();
      }
      readers_.release();
    }
  }

  void fill(std::size_t index) {
    const auto& batch = order_.batches[index];
    const auto chunks = std::span{order_.chunks}.subspan(batch.first, batch.count);
    chunks[0].set->reader->read(chunks, {place_of(index), batch.bytes});
  }

  copier* device_;  ///< Null if this thread can write all targets.
  read_schedule order_;
  std::size_t window_;
  std::shared_ptr<std::byte> own_ring_;
  std::size_t released_ = 0;  ///< Batches, as is the next.
  std::size_t taken_ = 0;
  std::size_t chunks_taken_ = 0;
  const std::byte* present_bytes_ = nullptr;
  std::vector<slot> ring_;
  thread_pool readers_;  // Last, so that its threads end before the memory is freed.
};

}  // namespace stint::detail
