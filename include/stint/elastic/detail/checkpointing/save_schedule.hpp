#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <optional>

#include <stint/core/event.hpp>
#include <stint/elastic/checkpointing.hpp>
#include <stint/metrics/young_interval.hpp>

// When checkpoints are due, and how far behind they are.
namespace stint::detail {

/// When checkpoints are due: at a fixed interval, at Young's, or automatically. Every member works
/// the interval out, so that any can take the coordinator's place, but only the coordinator's
/// counts.
class save_schedule {
 public:
  explicit save_schedule(const checkpointing_options& setup)
      : is_automatic_{!setup.tune_checkpoints &&
                      setup.checkpoint_every == checkpointing_options::automatic},
        is_tuned_{setup.tune_checkpoints || is_automatic_},
        prior_{setup.expected_mtbf},
        every_{is_tuned_ && setup.checkpoint_every <= 0 ? 10 : setup.checkpoint_every} {}

  /// In steps; 0 for never.
  std::int64_t every() const { return every_; }

  /// The step of a new run's first save.
  std::int64_t first() const { return is_automatic_ ? 1 : every_; }

  /// `losses` is how often the run has repeated steps since a checkpoint.
  void begin_generation(std::int64_t step, int losses) {
    last_saved_ = std::min(last_saved_.value_or(step), step);
    losses_ = losses;
    save_.reset();
    is_warm_ = false;
  }

  bool is_due(std::int64_t step, bool is_coordinator) const {
    if (!is_tuned_) return every_ > 0 && step % every_ == 0;
    const auto since = step - last_saved_.value_or(0);
    return is_coordinator && !save_ && since >= (since == step ? first() : every_);
  }

  /// After each vote. Gives an event when a save has been measured.
  std::optional<event> note(std::int64_t step, seconds took, bool is_writing, bool begins_save) {
    if (!is_tuned_) return std::nullopt;
    std::optional<event> news;
    const bool is_warm = std::exchange(is_warm_, true);
    trained_ += took;
    if (save_) {
      save_->cost += took - usual_step_.value_or(took);
      save_->writing += took;
      if (!is_writing) news = retune(step);
    } else if (is_warm) {
      usual_step_ = blend(usual_step_, took, 0.1);
      if (is_automatic_) every_ = steps_in(automatic_interval());
    }
    if (begins_save) {
      save_ = measured_save{};
      last_saved_ = step;
      trained_at_save_ = trained_;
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

  std::int64_t steps_in(seconds interval) const {
    return std::llround(std::clamp(interval / usual_step_.value_or(interval), 2.0, 1e12));
  }

  /// It doubles from two seconds to five minutes, so that a young run loses little, and is longer
  /// if saves would otherwise take more than 0.5% of the time. One slow step must not put them off
  /// for hours, so that holds only up to half an hour.
  seconds automatic_interval() const {
    const auto for_loss = std::clamp(trained_at_save_, seconds{2}, seconds{300});
    const auto for_cost = std::min(200 * cost_.value_or(seconds{0}), seconds{1800});
    return std::max({for_loss, for_cost, 1.5 * writing_});
  }

  std::optional<event> retune(std::int64_t step) {
    const auto last = *std::exchange(save_, std::nullopt);
    writing_ = last.writing;
    if (!usual_step_) return std::nullopt;
    // Less than this drowns in the noise of the steps.
    cost_ = blend(cost_, std::max(last.cost, *usual_step_ / 100), 0.3);
    const auto between_losses = (prior_ + *usual_step_ * double(step)) / (1 + losses_);
    const auto interval =
        is_automatic_ ? automatic_interval() : young_interval(*cost_, between_losses, writing_);
    every_ = steps_in(interval);
    return event{"interval",
                 0,
                 {{"step", step},
                  {"steps", every_},
                  {"seconds", interval.count()},
                  {"cost_s", cost_->count()},
                  {"mtbf_s", between_losses.count()}}};
  }

  bool is_automatic_;
  bool is_tuned_;  ///< Automatically or by Young.
  seconds prior_;
  std::int64_t every_;
  int losses_ = 0;
  bool is_warm_ = false;  ///< A generation's first step includes its start-up.
  std::optional<std::int64_t> last_saved_;
  std::optional<seconds> usual_step_;
  std::optional<seconds> cost_;
  std::optional<measured_save> save_;
  seconds writing_{};  ///< Of the last save.
  seconds trained_{};  ///< By this process.
  seconds trained_at_save_{};
};

/// Follows from the votes how far the newest checkpoint is behind, since a store that lags cannot
/// be asked. Until it has seen a save succeed, it counts from this process's first step.
class lag_watch {
 public:
  void begin_generation(std::int64_t step) {
    durable_ = std::min(durable_.value_or(step), step);
    under_way_.reset();
  }

  /// At a step whose save is due. Gives an event unless the save before it is durable.
  std::optional<event> note(std::int64_t step, bool is_writing, bool has_failed) {
    const bool lags = is_writing || has_failed;
    if (!lags && under_way_) durable_ = under_way_;
    if (!is_writing) under_way_ = step;
    missed_ = lags ? missed_ + 1 : 0;
    if (!lags) return std::nullopt;
    return event{
        "lag", 0, {{"step", step}, {"steps", step - durable_.value_or(0)}, {"missed", missed_}}};
  }

 private:
  std::optional<std::int64_t> durable_;
  std::optional<std::int64_t> under_way_;
  std::int64_t missed_ = 0;
};

}  // namespace stint::detail
