#pragma once

#include <cstddef>
#include <cstdint>

namespace stint::detail {

/// O_DIRECT moves multiples of this, between multiples of it in a file and in memory.
inline constexpr std::size_t sector = 4096;

constexpr std::size_t to_next_sector(std::uint64_t offset) {
  return (sector - offset % sector) % sector;
}

inline std::size_t to_next_sector(const std::byte* address) {
  return to_next_sector(reinterpret_cast<std::uintptr_t>(address));
}

}  // namespace stint::detail
