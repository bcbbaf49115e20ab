#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <map>
#include <string>

#include <stint/core/time.hpp>

// Histograms that ranks merge in a vote, so that each can compare its step times and digests with
// the others'.
namespace stint::detail {

/// How many ranks gave each value. Its size does not grow with the ranks.
using histogram = std::map<std::uint64_t, int>;
/// By topic.
using histograms = std::map<std::string, histogram>;

inline constexpr double shortest_time = 1e-6;
inline constexpr double bucket_ratio = 1.01;

/// Times that are within about 1% of each other share a value.
inline std::uint64_t bucket_of(seconds time) {
  const double ratio = std::clamp(time.count() / shortest_time, 1.0, 1e15);
  return static_cast<std::uint64_t>(std::lround(std::log(ratio) / std::log(bucket_ratio)));
}

inline seconds time_of(std::uint64_t bucket) {
  return seconds{shortest_time * std::pow(bucket_ratio, static_cast<double>(bucket))};
}

inline constexpr unsigned digit_bits = 12;

/// A time as the digits of its microseconds, by their shifts. A merge adds the digits, so it gives
/// the ranks' exact sum in three entries.
inline histogram summand_of(seconds time) {
  constexpr std::uint64_t base = 1U << digit_bits;
  const double most = base * base * base - 1;
  auto rest = static_cast<std::uint64_t>(std::llround(std::clamp(time.count() * 1e6, 0.0, most)));
  histogram digits;
  for (std::uint64_t shift = 0; rest > 0; shift += digit_bits, rest /= base)
    digits[shift] = static_cast<int>(rest % base);
  return digits;
}

inline seconds sum_of(const histogram& digits) {
  double microseconds = 0;
  for (const auto& [shift, digit] : digits)
    microseconds += std::ldexp(digit, static_cast<int>(shift));
  return seconds{microseconds / 1e6};
}

inline void add_to(histogram& sum, const histogram& values) {
  for (const auto& [value, ranks] : values) sum[value] += ranks;
}

inline int total_of(const histogram& values) {
  int total = 0;
  for (const auto& [value, ranks] : values) total += ranks;
  return total;
}

}  // namespace stint::detail
