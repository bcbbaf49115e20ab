#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>
#include <string>
#include <string_view>

// Byte-level helpers for the stores' binary formats and read buffers.
namespace stint::detail {

inline std::string_view text_of(std::span<const std::byte> bytes) {
  return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
}

/// The place of one field in a binary record. A number is little-endian, and as wide as its field.
struct field {
  std::size_t offset;
  std::size_t size;

  constexpr std::size_t end() const { return offset + size; }

  std::string text_in(std::span<const std::byte> record) const {
    return std::string{text_of(record.subspan(offset, size))};
  }

  std::uint64_t number_in(std::span<const std::byte> record) const {
    std::uint64_t number = 0;
    for (auto at = end(); at-- > offset;) {
      number = number << 8U | std::to_integer<std::uint64_t>(record[at]);
    }
    return number;
  }

  void set(std::span<std::byte> record, std::string_view text) const {
    std::ranges::copy(std::as_bytes(std::span{text}).first(size), record.subspan(offset).begin());
  }

  void set(std::span<std::byte> record, std::uint64_t number) const {
    std::memcpy(&record[offset], &number, size);
  }
};

/// Copies the bytes that two ranges of one object have in common. Each comes with its offset.
inline void copy_overlap(std::span<const std::byte> from, std::uint64_t from_offset,
                         std::span<std::byte> to, std::uint64_t to_offset) {
  const auto begin = std::max(from_offset, to_offset);
  const auto end = std::min(from_offset + from.size(), to_offset + to.size());
  if (begin >= end) return;
  std::copy_n(&from[begin - from_offset], end - begin, &to[begin - to_offset]);
}

/// The part of a read's buffer that an object of that size fills.
inline std::span<std::byte> clipped(std::span<std::byte> into, std::uint64_t offset,
                                    std::uint64_t size) {
  return into.first(std::min<std::uint64_t>(into.size(), size - std::min(offset, size)));
}

/// O_DIRECT needs sizes, file offsets and addresses that are multiples of this.
inline constexpr std::size_t sector = 4096;

constexpr std::size_t to_next_sector(std::uint64_t offset) {
  return (sector - offset % sector) % sector;
}

inline std::size_t to_next_sector(const std::byte* address) {
  return to_next_sector(reinterpret_cast<std::uintptr_t>(address));
}

}  // namespace stint::detail
