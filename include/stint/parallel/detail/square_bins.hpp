#pragma once

#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <limits>
#include <span>

#include <stint/core/config.hpp>

namespace stint::detail {

/// Parameters and shards begin at multiples of this many elements.
inline constexpr std::size_t shard_alignment = 128;

/// A sum of squares whose bits do not depend on how the ranks divide the elements.
///
/// The squares of each block of `shard_alignment` elements are added in a fixed order. The block's
/// sum is then added as an integer to the bin of its exponent, and integers add up in any order.
struct square_bins {
  static constexpr std::size_t count = 512;

  struct term {
    std::size_t bin;
    std::uint64_t units;  ///< Below 2^28, so a bin has room for 2^36 blocks, or 8e12 elements.
  };

  /// Only a sum that is not finite gets to the last bin.
  STINT_HOST_DEVICE static term term_of(double sum) {
    std::uint64_t bits = 0;
    std::memcpy(&bits, &sum, sizeof sum);
    const auto exponent = (bits >> 52U) & 0x7ffU;
    if (exponent == 0) return {0, 0};
    const auto significand = (bits & (one - 1)) | one;
    return {exponent / 4, significand >> (dropped_bits - exponent % 4)};
  }

  static double total(std::span<const std::uint64_t> bins) {
    if (bins.back() != 0) return std::numeric_limits<double>::infinity();
    double sum = 0;
    for (int exponent = int{dropped_bits} - 1075; const auto units : bins) {
      sum += std::ldexp(static_cast<double>(units), exponent);
      exponent += 4;
    }
    return sum;
  }

 private:
  static constexpr std::uint64_t one = std::uint64_t{1} << 52U;
  static constexpr unsigned dropped_bits = 28;
};

}  // namespace stint::detail
