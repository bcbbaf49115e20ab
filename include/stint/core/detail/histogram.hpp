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

inline void add_to(histogram& sum, const histogram& values) {
  for (const auto& [value, ranks] : values) sum[value] += ranks;
}

inline int total_of(const histogram& values) {
  int total = 0;
  for (const auto& [value, ranks] : values) total += ranks;
  return total;
}

}  // namespace stint::detail
