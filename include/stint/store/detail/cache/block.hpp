#pragma once

#include <fcntl.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <xxhash.h>

#include <algorithm>
#include <array>
#include <ctime>
#include <string>
#include <vector>

#include <stint/core/detail/hash.hpp>
#include <stint/core/detail/posix.hpp>
#include <stint/store/detail/bytes.hpp>

namespace stint::detail {

/// One cached block of an object. Its file is made of pages that each end in a checksum of their
/// bytes and position. Every read verifies the pages, so a half-written, stale or damaged file is
/// only a cache miss, and nothing has to be synced or renamed.
struct cache_block {
  std::string name;
  std::uint64_t start = 0;  ///< In the object.
  std::size_t size = 0;

  static constexpr std::size_t page = std::size_t{64} << 10U;

  static constexpr std::uint64_t file_size(std::uint64_t bytes) {
    return bytes + (bytes + page - 1) / page * sizeof(XXH64_hash_t);
  }

  /// Copies this block's share of `into`, which is the object from `offset` on. False on a miss.
  bool read(int file, std::uint64_t offset, std::span<std::byte> into) const {
    std::vector<std::byte> buffer(page);
    const auto end = std::min<std::uint64_t>(size, offset + into.size() - start);
    for (auto at = (std::max(offset, start) - start) / page * page; at < end; at += page) {
      const auto bytes = std::span{buffer}.first(std::min(page, size - at));
      XXH64_hash_t expected = 0;
      if (!transfer(&::preadv, file, at, bytes, expected) || checksum(at, bytes) != expected) {
        return false;
      }
      copy_overlap(bytes, start + at, into, offset);
    }
    mark_used(file);
    return true;
  }

  bool write(int file, std::span<std::byte> contents) const {
    for (std::size_t at = 0; at < size; at += page) {
      const auto bytes = contents.subspan(at, std::min(page, size - at));
      auto sum = checksum(at, bytes);
      if (!transfer(&::pwritev, file, at, bytes, sum)) return false;
    }
    mark_used(file);
    return true;
  }

 private:
  template <class Call>
  static bool transfer(Call call, int file, std::uint64_t at, std::span<std::byte> bytes,
                       XXH64_hash_t& sum) {
    const std::array<iovec, 2> parts{{{bytes.data(), bytes.size()}, {&sum, sizeof sum}}};
    return call(file, parts.data(), 2, static_cast<off_t>(file_size(at))) ==
           static_cast<ssize_t>(bytes.size() + sizeof sum);
  }

  XXH64_hash_t checksum(std::uint64_t at, std::span<const std::byte> bytes) const {
    return hash_of(bytes) ^ XXH3_64bits_withSeed(name.data(), name.size(), at);
  }

  /// Sets the time by which blocks are evicted. The kernel's own timestamps are too coarse.
  static void mark_used(int file) {
    timespec now{};
    ::clock_gettime(CLOCK_REALTIME, &now);
    const std::array times{now, now};
    ::futimens(file, times.data());
  }
};

}  // namespace stint::detail
