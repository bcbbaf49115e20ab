#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <ctime>

#include <stint/core/time.hpp>

namespace stint::detail {

/// Says how much of the state `state_checksums` may read between two updates, from the times of the
/// last steps and passes. A *window* lasts from an update to the next commit.
class checksum_budget {
 public:
  /// `share` is the part of a window that the passes may take from the program.
  explicit checksum_budget(double share) : share_{share} {}

  bool is_unlimited() const { return share_ >= 1; }

  /// `busy` is the processor time that the whole process has used in the window.
  void note_window(seconds length, seconds busy) {
    if (window_count_ == 0) windows_.fill(length);
    windows_.at(window_count_++ % windows_.size()) = length;
    busy_cores_ = length > seconds{0} ? busy / length : 1;
    slowest_pass_ *= 0.9;
  }

  /// The rate follows the fastest recent pass, since a slow one has usually waited for a core.
  void note_pass(std::size_t bytes, seconds took) {
    if (bytes == 0 || took <= seconds{0}) return;
    bytes_per_s_ = std::max(static_cast<double>(bytes) / took.count(), 0.9 * bytes_per_s_);
    slowest_pass_ = std::max(took, slowest_pass_);
  }

  /// The bytes that can be read in one window while the program waits.
  double exposed_bytes() const { return share_ * window().count() * bytes_per_s_; }

  /// The bytes that a background thread can read in one window. It gets the budget's share of all
  /// cores that the process keeps busy, and a tenth of the time in which it keeps none busy.
  double overlapped_bytes() const {
    const auto part = share_ * std::max(busy_cores_, 1.0) + std::max(1 - busy_cores_, 0.0) / 10;
    return part * window().count() * bytes_per_s_;
  }

  /// How far into a window a background pass has to begin, to end just before the commit.
  seconds latest_start() const { return 0.98 * window() - 1.5 * slowest_pass_; }

  static seconds processor_time() { return seconds{double(std::clock()) / CLOCKS_PER_SEC}; }

 private:
  seconds window() const { return std::ranges::min(windows_); }

  double share_;
  std::array<seconds, 4> windows_{};
  std::size_t window_count_ = 0;
  double busy_cores_ = 1;
  double bytes_per_s_ = 5e9;
  seconds slowest_pass_{};
};

}  // namespace stint::detail
