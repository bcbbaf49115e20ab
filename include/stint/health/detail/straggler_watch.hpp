#pragma once

#include <bitset>
#include <cstddef>
#include <optional>

#include <stint/core/detail/histogram.hpp>

namespace stint::detail {

/// Lets a rank judge its own compute time against that of the peers which do the same work.
class straggler_watch {
 public:
  static constexpr std::size_t window = 32;
  static constexpr std::size_t enough = 24;

  explicit straggler_watch(double factor) : factor_{factor} {}

  /// `all` includes this rank. When it has become a straggler, gives its peers' time.
  std::optional<seconds> note(std::uint64_t own_bucket, histogram all) {
    if (--all[own_bucket] < 0 || total_of(all) == 0 || factor_ <= 0) return std::nullopt;
    const auto usual = time_of(median_of(all));
    const auto own = time_of(own_bucket);
    late_ <<= 1;
    late_[0] = own > factor_ * usual && own - usual > scheduling_noise;
    if (late_.count() < window / 4) is_named_ = false;
    if (is_named_ || late_.count() < enough) return std::nullopt;
    is_named_ = true;
    return usual;
  }

 private:
  static constexpr seconds scheduling_noise{0.005};

  /// The lower one, so that two slow ranks of three do not hide each other.
  static std::uint64_t median_of(const histogram& values) {
    int left = (total_of(values) + 1) / 2;
    for (const auto& [value, ranks] : values) {
      left -= ranks;
      if (left <= 0) return value;
    }
    return 0;
  }

  double factor_;
  std::bitset<window> late_;
  bool is_named_ = false;
};

}  // namespace stint::detail
