#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include <stint/metrics/detail/clock_alignment.hpp>
#include <stint/metrics/detail/event_lines.hpp>
#include <stint/metrics/detail/goodput_accounting.hpp>
#include <stint/metrics/detail/incident_log.hpp>
#include <stint/metrics/detail/step_history.hpp>
#include <stint/metrics/event_log.hpp>
#include <stint/metrics/run_progress.hpp>

namespace stint::detail {

/// Builds a `run_progress` from a run's events in order, in memory that does not grow with the
/// steps. It can be stored as JSON and go on later.
class progress_tracker {
 public:
  /// `targets` are the steps that the coming events go back to. The tracker adds the latest
  /// checkpoints. Without an observer, it follows only the series `loss` and `step_s`.
  void begin(rewind_targets targets, const run_observer* observer) {
    targets_ = std::move(targets);
    targets_.insert(staged_steps_.begin(), staged_steps_.end());
    observer_ = observer;
    last_step_ = parse_event(last_step_line_);
  }

  /// `time` is the event's aligned time.
  void add(double time, event entry) {
    if (entry.name != "step") incidents_.follow(entry, accounting_.so_far());
    accounting_.add(time, entry, &targets_);
    entry.time = time;
    tell(&run_observer::on_event, entry);
    if (entry.generation >= restored_generation_) follow(entry);
    if (entry.name == "step") {
      last_step_ = std::move(entry);
      return;
    }
    if (entry.name == "generation") wanted_ = count_in(entry, "wanted");
    if (entry.name == "fault") last_fault_line_ = event_line(entry);
    if (const auto sentence = incident_in(entry)) {
      tell(&run_observer::on_incident, entry, *sentence);
      incidents_.add(entry);
    }
  }

  /// Whether the result would differ if this event had come before some of those so far.
  bool needs_order(const event& entry) const {
    return moves_the_clock(entry) || is_rollback(entry) || entry.name == "upgrade" ||
           (entry.name == "checkpoint" && entry.generation < restored_generation_);
  }

  /// False if the run went back to a step that was no longer remembered.
  bool is_exact() const { return is_exact_ && accounting_.is_exact(); }

  /// Comes before `fields` stores the tracker.
  void prepare_to_store() {
    last_step_line_ = last_step_ ? event_line(*last_step_) : "";
    incidents_.prepare_to_store();
    if (saved_steps_.size() <= checkpoints_kept) return;
    saved_steps_.erase(saved_steps_.begin(), saved_steps_.end() - checkpoints_kept);
    has_forgotten_saves_ = true;
  }

  /// Ends the tracking. Only `is_exact` may follow.
  run_progress close(const std::function<bool()>& owns_ranks) {
    run_progress result{.wanted_ranks = wanted_,
                        .last_step = last_step_,
                        .last_fault = parse_event(last_fault_line_)};
    for (auto& [name, history] : series_) {
      if (!history.empty()) result.values[name] = history.newest();
    }
    if (!saved_steps_.empty()) result.checkpoint_step = saved_steps_.back();
    const double now = unix_time();
    const bool is_overdue = now - step_time_ > 5 + 3 * series_["step_s"].newest();
    const bool counts = is_overdue && owns_ranks && owns_ranks();
    const auto before_closing = recovery_losses::in(accounting_.so_far());
    result.summary = accounting_.close(counts ? std::optional{now} : std::nullopt);
    incidents_.close(result, before_closing);
    return result;
  }

  template <class Io>
  friend void fields(Io io, progress_tracker& self) {
    io("accounting", self.accounting_);
    io("series", self.series_);
    io("staged_steps", self.staged_steps_);
    io("saved_steps", self.saved_steps_);
    io("has_forgotten_saves", self.has_forgotten_saves_);
    io("incidents", self.incidents_);
    io("last_step", self.last_step_line_);
    io("last_fault", self.last_fault_line_);
    io("wanted", self.wanted_);
    io("restored_generation", self.restored_generation_);
    io("ranks", self.ranks_);
    io("peak", self.peak_);
    io("step", self.step_);
    io("step_time", self.step_time_);
  }

 private:
  static constexpr std::size_t checkpoints_kept = 128;

  template <class Callback, class... Arguments>
  void tell(Callback run_observer::* callback, const Arguments&... arguments) const {
    if (observer_ != nullptr && observer_->*callback) (observer_->*callback)(arguments...);
  }

  void follow(const event& entry) {
    if (entry.name == "step") return follow_step(entry);
    if (entry.name == "restore") {
      restored_generation_ = entry.generation;
      ranks_ = entry.number("ranks");
      peak_ = entry.number("peak_flops");
      step_ = count_in(entry, "step");
      step_time_ = entry.time;
    }
    if (entry.name == "restore" || is_rollback(entry)) abandon_after(count_in(entry, "step"));
    if (entry.name == "checkpoint") follow_save(entry.text("status"), count_in(entry, "step"));
    if (observer_ == nullptr || is_reserved_event(entry.name)) return;
    const auto step = entry.fields.contains("step") ? count_in(entry, "step") : step_;
    for (const auto& [field, value] : entry.fields) {
      if (field != "step" && (entry.find<double>(field) || entry.find<std::int64_t>(field)))
        add_sample(entry.name + "." + field, {step, entry.time, entry.number(field)});
    }
  }

  void follow_step(const event& entry) {
    if (restored_generation_ == INT64_MIN) return;
    const double took = entry.time - std::exchange(step_time_, entry.time);
    step_ = count_in(entry, "step");
    const auto add = [&](const char* to, double value) {
      add_sample(to, {step_, entry.time, value});
    };
    if (entry.fields.contains("loss")) add("loss", entry.number("loss"));
    add("step_s", took);
    if (observer_ == nullptr) return;
    add("ranks", ranks_);
    const double flops = entry.number("flops");
    if (const double peak = took * ranks_ * peak_; peak > 0 && flops > 0) add("mfu", flops / peak);
  }

  void follow_save(const std::string& status, std::int64_t step) {
    if (status == "durable" && !std::ranges::binary_search(saved_steps_, step))
      saved_steps_.insert(std::ranges::upper_bound(saved_steps_, step), step);
    if (status != "staged") return;
    targets_.insert(staged_steps_.emplace_back(step));
    if (staged_steps_.size() <= checkpoints_kept) return;
    targets_.erase(targets_.find(staged_steps_.front()));
    staged_steps_.erase(staged_steps_.begin());
  }

  void add_sample(const std::string& name, const series_sample& sample) {
    series_[name].push(sample.step, sample.value, &targets_);
    tell(&run_observer::on_sample, name, sample);
  }

  void abandon_after(std::int64_t step) {
    saved_steps_.erase(std::ranges::upper_bound(saved_steps_, step), saved_steps_.end());
    if (saved_steps_.empty() && has_forgotten_saves_) is_exact_ = false;
    for (auto& [name, history] : series_) is_exact_ = history.abandon_after(step) && is_exact_;
    tell(&run_observer::on_rewind, step);
  }

  const run_observer* observer_ = nullptr;
  rewind_targets targets_;
  goodput_accounting accounting_;
  std::map<std::string, step_history<double>> series_;
  std::vector<std::int64_t> staged_steps_;  ///< Of the latest saves.
  std::vector<std::int64_t> saved_steps_;   ///< Sorted.
  bool has_forgotten_saves_ = false;
  incident_log incidents_;
  std::optional<event> last_step_;
  std::string last_step_line_;  ///< The form in which it is stored.
  std::string last_fault_line_;
  std::int64_t wanted_ = 0;
  std::int64_t restored_generation_ = INT64_MIN;
  double ranks_ = 0;
  double peak_ = 0;
  std::int64_t step_ = 0;  ///< Of the last step or restore.
  double step_time_ = 0;
  bool is_exact_ = true;
};

}  // namespace stint::detail
