#pragma once

#include <bit>
#include <cstdint>

// The 16-bit floating-point types. Their conversions round to nearest even, have no branches, so
// that loops over them vectorise, and never make a subnormal float, so that flush-to-zero modes do
// not change them.
namespace stint {
namespace detail {

constexpr std::uint32_t select(bool condition, std::uint32_t yes, std::uint32_t no) {
  const std::uint32_t mask = 0U - static_cast<std::uint32_t>(condition);
  return (yes & mask) | (no & ~mask);
}

inline constexpr std::uint32_t float_magnitude = 0x7fffffff;
inline constexpr std::uint32_t float_infinity = 0x7f800000;

constexpr bool is_finite_double(double value) {
  constexpr std::uint64_t exponent = std::uint64_t{0x7ff} << 52U;
  return (std::bit_cast<std::uint64_t>(value) & exponent) != exponent;
}

}  // namespace detail

/// Like `std::isfinite`, but still right under `-ffast-math`.
constexpr bool is_finite(float value) {
  return (std::bit_cast<std::uint32_t>(value) & detail::float_magnitude) < detail::float_infinity;
}

/// Storage for a bfloat16. Compute in float.
struct bfloat16 {
  std::uint16_t bits;

  bfloat16() = default;

  constexpr explicit bfloat16(float value) : bits{narrow(std::bit_cast<std::uint32_t>(value))} {}

  constexpr explicit operator float() const {
    return std::bit_cast<float>(std::uint32_t{bits} << 16U);
  }

 private:
  static constexpr std::uint16_t narrow(std::uint32_t wide) {
    const std::uint32_t rounded = wide + 0x7fff + ((wide >> 16U) & 1U);
    const bool nan = (wide & detail::float_magnitude) > detail::float_infinity;
    return static_cast<std::uint16_t>(detail::select(nan, wide | 0x400000U, rounded) >> 16U);
  }
};

/// Storage for an IEEE binary16. Compute in float.
struct float16 {
  std::uint16_t bits;

  float16() = default;

  constexpr explicit float16(float value) : bits{narrow(std::bit_cast<std::uint32_t>(value))} {}

  constexpr explicit operator float() const {
    const std::uint32_t magnitude = bits & 0x7fffU;
    const std::uint32_t normal = (magnitude << 13U) + rebias;
    const auto subnormal =
        std::bit_cast<std::uint32_t>(static_cast<float>(static_cast<int>(magnitude)) * 0x1p-24F);
    std::uint32_t wide = detail::select(magnitude < 0x400, subnormal, normal);
    wide = detail::select(magnitude >= 0x7c00, normal + rebias, wide);
    return std::bit_cast<float>(wide | ((bits & 0x8000U) << 16U));
  }

 private:
  static constexpr std::uint32_t rebias = (127U - 15U) << 23U;

  static constexpr std::uint16_t narrow(std::uint32_t wide) {
    const std::uint32_t magnitude = wide & detail::float_magnitude;
    const std::uint32_t normal = (magnitude - rebias + 0xfff + ((magnitude >> 13U) & 1U)) >> 13U;
    // Floats near 0.5 are spaced like subnormal halves, so the addition does the rounding.
    const std::uint32_t subnormal =
        std::bit_cast<std::uint32_t>(std::bit_cast<float>(magnitude) + 0.5F) - 0x3f000000U;
    std::uint32_t half = detail::select(magnitude < 0x38800000, subnormal, normal);
    half = detail::select(magnitude >= 0x47800000, 0x7c00, half);
    half = detail::select(magnitude > detail::float_infinity, 0x7e00, half);
    return static_cast<std::uint16_t>(half | ((wide >> 16U) & 0x8000U));
  }
};

}  // namespace stint
