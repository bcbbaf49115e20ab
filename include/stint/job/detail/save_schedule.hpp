#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <optional>

#include <stint/core/event.hpp>
#include <stint/job/options.hpp>
#include <stint/metrics/detail/young.hpp>

namespace stint::detail {

/// When checkpoints are due. Every member tunes the interval, so that any can take the
/// coordinator's place, but only the coordinator's counts.
class save_schedule {
 public:
  explicit save_schedule(const options& setup)
      : is_tuned_{setup.tune_checkpoints},
        prior_{setup.expected_mtbf},
        every_{is_tuned_ && setup.checkpoint_every == 0 ? 10 : setup.checkpoint_every} {}

  /// In steps; 0 for never.
  std::int64_t every() const { return every_; }

  /// `losses` is how often the run has repeated steps since a checkpoint.
  void begin_generation(std::int64_t step, int losses) {
    last_saved_ = std::min(last_saved_.value_or(step), step);
    losses_ = losses;
    save_.reset();
    is_warm_ = false;
  }

  bool is_due(std::int64_t step, bool is_coordinator) const {
    if (!is_tuned_) return every_ > 0 && step % every_ == 0;
    return is_coordinator && !save_ && step - last_saved_.value_or(0) >= every_;
  }

  /// After each vote. Gives an event when a save has been measured.
  std::optional<event> note(std::int64_t step, seconds took, bool is_writing, bool begins_save) {
    if (!is_tuned_) return std::nullopt;
    std::optional<event> news;
    const bool is_warm = std::exchange(is_warm_, true);
    if (save_) {
      save_->cost += took - usual_step_.value_or(took);
      save_->writing += took;
      if (!is_writing) news = retune(step);
    } else if (is_warm) {
      usual_step_ = blend(usual_step_, took, 0.1);
    }
    if (begins_save) {
      save_ = measured_save{};
      last_saved_ = step;
    }
    return news;
  }

 private:
  /// What it has added to the steps that it overlapped, and how long those took.
  struct measured_save {
    seconds cost{};
    seconds writing{};
  };

  static seconds blend(std::optional<seconds> mean, seconds next, double weight) {
    return mean.value_or(next) * (1 - weight) + next * weight;
  }

  std::optional<event> retune(std::int64_t step) {
    const auto last = *std::exchange(save_, std::nullopt);
    if (!usual_step_) return std::nullopt;
    // Less than this drowns in the noise of the steps.
    cost_ = blend(cost_, std::max(last.cost, *usual_step_ / 100), 0.3);
    const auto between_losses = (prior_ + *usual_step_ * double(step)) / (1 + losses_);
    const auto interval = best_interval(*cost_, between_losses, last.writing);
    every_ = std::llround(std::clamp(interval / *usual_step_, 2.0, 1e12));
    return event{"interval",
                 0,
                 {{"step", step},
                  {"steps", every_},
                  {"seconds", interval.count()},
                  {"cost_s", cost_->count()},
                  {"mtbf_s", between_losses.count()}}};
  }

  bool is_tuned_;
  seconds prior_;
  std::int64_t every_;
  int losses_ = 0;
  bool is_warm_ = false;  ///< A generation's first step includes its start-up.
  std::optional<std::int64_t> last_saved_;
  std::optional<seconds> usual_step_;
  std::optional<seconds> cost_;
  std::optional<measured_save> save_;
};

}  // namespace stint::detail
