#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <optional>

#include <stint/core/time.hpp>

namespace stint::detail {

/// Tells one rank when its waits for collectives have grown so long that the links are worth a
/// probe. It needs nothing from other ranks. A slow link is only one cause of long waits, so it
/// spaces the probes that find nothing: they cost at most a tenth of what the waits have lost.
class wait_watch {
 public:
  static constexpr std::size_t window = 8;

  /// A link may have been slow from the start, so any waits that matter are worth one probe.
  void distrust_first_waits() { distrusts_ = true; }

  /// The steps of another generation follow. What was usual before is still expected.
  void forget_recent() { count_ = 0; }

  void note(seconds waited, seconds step) {
    waits_[count_++ % window] = waited;
    step_ = step;
    if (count_ < window) return;
    usual_ = std::min(usual_.value_or(median()), median());
    if (has_risen()) lost_ += excess();
  }

  bool wants_probe() const {
    if (count_ < window) return false;
    if (distrusts_ && shortest() > std::max(scheduling_noise, step_ / 5)) return true;
    return has_risen() && lost_ >= 10 * last_probe_;
  }

  /// The share of a step by which the waits are longer than they have been.
  double lost_share() const {
    return count_ >= window && has_risen() ? std::min(1.0, excess() / step_) : 0;
  }

  /// A probe has led to a change, which should bring the usual waits back.
  void expect_recovery() { after_probe({}); }

  /// A probe that took so long has led to nothing, so the present waits become the usual ones.
  void accept(seconds probe) {
    if (count_ >= window) usual_ = median();
    after_probe(probe);
  }

 private:
  static constexpr seconds scheduling_noise{0.005};

  seconds shortest() const { return std::ranges::min(waits_); }

  seconds median() const {
    auto sorted = waits_;
    std::ranges::sort(sorted);
    return sorted[window / 2];
  }

  /// What each of the recent steps has waited beyond the usual.
  seconds excess() const { return shortest() - usual_.value_or(shortest()); }

  bool has_risen() const {
    return excess() > std::max({scheduling_noise, step_ / 20, usual_.value_or(seconds{}) / 2});
  }

  void after_probe(seconds cost) {
    distrusts_ = false;
    last_probe_ = cost;
    lost_ = {};
    count_ = 0;
  }

  std::array<seconds, window> waits_{};
  std::size_t count_ = 0;
  seconds step_{};
  std::optional<seconds> usual_;  ///< The lowest median since the last probe that found nothing.
  seconds lost_{};                ///< Since the last probe.
  seconds last_probe_{};
  bool distrusts_ = false;
};

}  // namespace stint::detail
