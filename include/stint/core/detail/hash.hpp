#pragma once

#include <xxhash.h>

#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>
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

/// Tells a flipped bit, which hardware causes, from a change that a program has made.
inline int bits_that_differ(std::span<const std::byte> one, const std::byte* other) {
  if (std::memcmp(one.data(), other, one.size()) == 0) return 0;
  int bits = 0;
  for (const auto each : one) bits += std::popcount(std::to_integer<unsigned>(each ^ *other++));
  return bits;
}

}  // namespace stint::detail
