#pragma once

#include <bit>
#include <cstdint>

namespace stint::detail {

/// The SplitMix64 finaliser.
inline std::uint64_t mixed_bits(std::uint64_t x) {
  x = (x ^ (x >> 30U)) * 0xbf58476d1ce4e5b9;
  x = (x ^ (x >> 27U)) * 0x94d049bb133111eb;
  return x ^ (x >> 31U);
}

/// An endless order of samples, in which each pass is a new shuffle. It takes no memory. A saved
/// cursor is a place in it, so it must never change.
struct shuffle {
  std::uint64_t samples;
  std::uint64_t seed;

  /// A Feistel network permutes the next power of four; walking its cycles stays in range.
  std::uint64_t operator()(std::uint64_t place) const {
    const auto key = mixed_bits(mixed_bits(seed + 1) + place / samples);
    const auto half_bits = (static_cast<unsigned>(std::bit_width(samples)) + 1) / 2;
    const auto mask = (std::uint64_t{1} << half_bits) - 1;
    auto index = place % samples;
    do {
      for (std::uint64_t round = 0; round < 6; ++round) {
        const auto low = index & mask;
        const auto scrambled = mixed_bits(mixed_bits(key + round) ^ low);
        index = (low << half_bits) | (((index >> half_bits) ^ scrambled) & mask);
      }
    } while (index >= samples);
    return index;
  }
};

}  // namespace stint::detail
