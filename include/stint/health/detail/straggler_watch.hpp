#pragma once

#include <bitset>
#include <cstddef>
#include <optional>

#include <stint/core/detail/histogram.hpp>

namespace stint::detail {

/// Lets a rank judge its own compute time against that of the peers which do the same work.
class straggler_watch {
 public:
  static constexpr std::size_t usual_window = 32;

  /// A straggler is late in three quarters of the last `window` steps.
  explicit straggler_watch(double factor, std::size_t window = usual_window)
      : factor_{factor}, window_{window} {}

  bool was_late() const { return late_[0]; }
  /// Whether it has become a straggler, and has not recovered since.
  bool is_named() const { return is_named_; }

  /// `all` includes this rank. When it has become a straggler, gives its peers' time.
  std::optional<seconds> note(std::uint64_t own_bucket, histogram all) {
    if (--all[own_bucket] < 0 || total_of(all) == 0 || factor_ <= 0) return std::nullopt;
    const auto usual = time_of(median_of(all));
    const auto own = time_of(own_bucket);
    late_ <<= 1;
    late_[0] = own > factor_ * usual && own - usual > scheduling_noise;
    const auto late_steps = (late_ << (usual_window - window_)).count();
    if (late_steps < window_ / 4) is_named_ = false;
    if (is_named_ || !was_late() || late_steps < window_ * 3 / 4) return std::nullopt;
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
  std::size_t window_;
  std::bitset<usual_window> late_;
  bool is_named_ = false;
};

}  // namespace stint::detail
