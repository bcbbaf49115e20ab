#pragma once

#include <xxhash.h>

#include <cstddef>
#include <cstdint>
#include <span>

// Some builds of xxHash for x86 have it. It takes the widest vectors that the CPU has.
// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" [[gnu::weak]] XXH64_hash_t XXH3_64bits_dispatch(const void* input, std::size_t len);

namespace stint::detail {

/// XXH3-64, the hash behind the checksums of stored and transferred data.
inline std::uint64_t hash_of(std::span<const std::byte> bytes) {
  const auto hash = XXH3_64bits_dispatch != nullptr ? XXH3_64bits_dispatch : XXH3_64bits;
  return hash(bytes.data(), bytes.size());
}

}  // namespace stint::detail
