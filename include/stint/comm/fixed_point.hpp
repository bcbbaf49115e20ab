#pragma once

#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <string>

#include <stint/core/config.hpp>
#include <stint/core/error.hpp>

namespace stint {

/// A format for sums whose bits do not depend on the order of their terms, or on which rank had
/// which. Encode each term, add the integers in any way, locally and with any collective, and
/// decode the total. Copies of it work in CUDA kernels.
///
/// A term that is out of range or not finite marks its sum as overflowed, whatever the other terms.
class fixed_point {
 public:
  static constexpr std::int64_t most_terms = std::int64_t{1} << 24U;

  /// For sums of at most `terms` terms, over all ranks, each no larger in magnitude than `bound`.
  /// Both are rounded up to a power of two. All ranks must give the same values.
  fixed_point(std::int64_t terms, double bound) {
    if (terms < 1 || terms > most_terms) {
      throw config_error{"a fixed-point sum takes 1 to " + std::to_string(most_terms) +
                         " terms, not " + std::to_string(terms)};
    }
    const auto bits = bits_of(bound);
    if (bits < bits_of(0x1p-256) || bits > bits_of(0x1p256)) {
      throw config_error{"the bound of a fixed-point sum must be between 2^-256 and 2^256"};
    }
    bound_bits_ = (bits + mantissa_mask) & ~mantissa_mask;
    // The count takes its bits twice: all terms may be at the bound, or all out of range.
    const auto count_bits = static_cast<int>(std::bit_width(static_cast<std::uint64_t>(terms - 1)));
    largest_sum_ = std::int64_t{1} << (61 - count_bits);
    resolution_ = std::ldexp(from_bits(bound_bits_), 2 * count_bits - 61);
    scale_ = 1 / resolution_;
  }

  /// Each term is rounded to the nearest multiple of this.
  STINT_HOST_DEVICE double resolution() const { return resolution_; }

  STINT_HOST_DEVICE std::int64_t encode(double term) const {
    // Comparing bits catches NaN too, even under -Ofast.
    const bool fits = (bits_of(term) & ~sign_mask) <= bound_bits_;
    const double steps = fits ? term * scale_ : static_cast<double>(2 * largest_sum_);
    return static_cast<std::int64_t>(std::rint(steps));
  }

  /// Whether any of the terms of `sum` was out of range or not finite.
  STINT_HOST_DEVICE bool overflowed(std::int64_t sum) const { return sum > largest_sum_; }

  /// The value of a sum, or NaN if the sum overflowed.
  STINT_HOST_DEVICE double decode(std::int64_t sum) const {
    const double value = static_cast<double>(sum) * resolution_;
    return from_bits(overflowed(sum) ? nan_bits : bits_of(value));
  }

  bool operator==(const fixed_point&) const = default;

 private:
  static constexpr std::uint64_t sign_mask = std::uint64_t{1} << 63U;
  static constexpr std::uint64_t mantissa_mask = (std::uint64_t{1} << 52U) - 1;
  static constexpr std::uint64_t nan_bits = std::uint64_t{0x7ff8} << 48U;

  // A kernel may call `std::bit_cast` only if nvcc is given a flag.
  STINT_HOST_DEVICE static std::uint64_t bits_of(double x) {
    std::uint64_t bits = 0;
    std::memcpy(&bits, &x, sizeof x);
    return bits;
  }

  STINT_HOST_DEVICE static double from_bits(std::uint64_t bits) {
    double x = 0;
    std::memcpy(&x, &bits, sizeof x);
    return x;
  }

  std::uint64_t bound_bits_;
  std::int64_t largest_sum_;
  double resolution_;
  double scale_;
};

}  // namespace stint
