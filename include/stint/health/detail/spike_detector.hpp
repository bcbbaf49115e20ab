#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <optional>
#include <vector>

#include <stint/core/half.hpp>

namespace stint::detail {

/// Tells whether a number, such as a step's loss, is far above its recent values.
///
/// A spike exceeds their median by three times as much as their maximum does, and by a tenth. That
/// assumes no distribution: a noisy series gets a high limit, and one spike raises the limit for
/// the next. A series that has not varied has no scale, and so no spikes.
class spike_detector {
 public:
  static constexpr std::size_t fewest_values = 32;
  static constexpr std::size_t most_values = 128;

  void add(double value) {
    if (!is_finite_double(value)) return;
    if (values_.size() < most_values) values_.emplace_back();
    values_[added_++ % most_values] = value;
  }

  /// The largest value that is no spike, if there is one.
  std::optional<double> limit() const {
    if (values_.size() < fewest_values) return std::nullopt;
    auto sorted = values_;
    const auto middle = sorted.begin() + std::ssize(sorted) / 2;
    std::nth_element(sorted.begin(), middle, sorted.end());
    const double median = *middle;
    const auto [least, most] = std::ranges::minmax(sorted);
    // Among few distinct values, the median can be the maximum.
    const double spread = most > median ? most - median : median - least;
    if (spread <= 0) return std::nullopt;
    return median + std::max(3 * spread, std::abs(median) / 10);
  }

  bool is_spike(double value) const {
    if (!is_finite_double(value)) return false;
    // This settles nearly every step, without a sort.
    if (std::ranges::any_of(values_, [&](double each) { return each >= value; })) return false;
    const auto highest = limit();
    return highest && value > *highest;
  }

 private:
  std::vector<double> values_;
  std::size_t added_ = 0;
};

}  // namespace stint::detail
