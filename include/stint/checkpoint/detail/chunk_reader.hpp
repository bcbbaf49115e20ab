#pragma once

#include <algorithm>
#include <array>
#include <cstring>
#include <functional>
#include <memory>
#include <span>

#include <stint/core/detail/block.hpp>
#include <stint/core/detail/posix.hpp>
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

/// A piece that can be had from somewhere.
struct source {
  const piece* part;
  /// Fills `into` with verified bytes, or throws. Empty if the piece is this process's own.
  std::function<void(std::size_t chunk, std::span<std::byte> into)> read_chunk;
  int donor = -1;         ///< The other rank that has it in memory, if one does.
  std::size_t index = 0;  ///< Among the donor's blocks.
};

/// Brings bytes from sources to blocks through a ring of chunks in host memory, so that one chunk
/// is read and verified while the device still takes in those before it.
class chunk_reader {
 public:
  /// `device` may be null if all targets are on the host.
  explicit chunk_reader(copier* device)
      : device_{device},
        plain_{map_pages(device != nullptr ? 0 : slots * chunk_bytes)},
        ring_{device != nullptr ? device->landing(slots * chunk_bytes) : plain_.get()} {
    if (device == nullptr) return;
    for (auto& each : emptied_) each = device->make_mark();
  }

  void copy(const source& from, std::size_t offset, std::span<std::byte> to, bool to_host) {
    while (!to.empty()) {
      const auto* bytes = load(from, offset / chunk_bytes) + offset % chunk_bytes;
      const auto count = std::min(to.size(), chunk_bytes - offset % chunk_bytes);
      if (to_host) {
        std::memcpy(to.data(), bytes, count);
      } else {
        device_->enqueue(to.data(), bytes, count);
      }
      offset += count;
      to = to.subspan(count);
    }
  }

  /// Returns once nothing more will be written to any target.
  void settle() const {
    if (device_ != nullptr) device_->synchronize();
  }

 private:
  static constexpr std::size_t slots = 3;

  const std::byte* load(const source& from, std::size_t chunk) {
    if (holder_ != &from || chunk_ != chunk) {
      if (device_ != nullptr) emptied_[slot_]->place();
      slot_ = (slot_ + 1) % slots;
      if (device_ != nullptr) emptied_[slot_]->await();
      from.read_chunk(chunk,
                      {ring_ + slot_ * chunk_bytes, size_of_chunk(chunk, from.part->bytes())});
      holder_ = &from;
      chunk_ = chunk;
    }
    return ring_ + slot_ * chunk_bytes;
  }

  copier* device_;
  std::shared_ptr<std::byte> plain_;
  std::byte* ring_;
  std::array<std::unique_ptr<copier::mark>, slots> emptied_;
  std::size_t slot_ = 0;
  const source* holder_ = nullptr;
  std::size_t chunk_ = 0;
};

}  // namespace stint::detail
