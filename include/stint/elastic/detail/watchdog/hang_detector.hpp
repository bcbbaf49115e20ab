#pragma once

#include <fmt/core.h>

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <utility>

#include <stint/core/detail/periodic_timer.hpp>
#include <stint/elastic/detail/builtin_component.hpp>
#include <stint/elastic/detail/watchdog/hang_dumper.hpp>

namespace stint::detail {

/// The watchdog's thread for one generation. It polls foreign traffic, ends the generation when the
/// training thread makes no progress, and ends the process if that thread is stuck even then.
class hang_detector {
 public:
  hang_detector(generation_state& gen, hang_dumper& dumper)
      : gen_{&gen},
        dumper_{&dumper},
        allowance_{gen.job->rules.hang_timeout},
        timer_{"stint-watchdog", [this] { return check(); }},
        on_stop_{gen.traffic.stop_token(), [this] { timer_.wake(); }} {}

  /// How long other ranks may keep this one waiting.
  void allow(seconds wait) { allowance_ = wait; }

  bool has_ended_in_stall() const {
    const auto end = gen_->link->end();
    return end && end->kind == fault_kind::stalled;
  }

 private:
  static constexpr seconds tick{0.02};
  /// A longer gap between ticks means that the whole process was frozen.
  static constexpr seconds longest_gap{1};

  seconds check() {
    auto& traffic = gen_->traffic;
    if (traffic.is_stopped()) {
      between_steps_.reset();
      check_aborts();
    } else if (const auto problem = traffic.foreign().first_problem()) {
      traffic.fail(*problem);
    } else if (const auto cause = has_stalled_ ? std::nullopt : stall()) {
      has_stalled_ = true;
      gen_->link->abandon(fault_kind::stalled, *cause);
    } else if (has_stalled_ && gen_->link->end()) {
      traffic.stop();  // It had ended in order, which stops nothing.
    } else if (std::exchange(was_overdue_, is_overdue_) != is_overdue_) {
      dumper_->suspect(is_overdue_);
    }
    return tick;
  }

  std::optional<std::string> stall() {
    auto& activity = gen_->activity;
    const seconds gap = elapsed_since(std::exchange(last_tick_, clock::now()));
    const auto calls = activity.calls().total_calls();
    if (std::exchange(calls_, calls) != calls) activity.note_progress();
    const bool is_in_section = !between_steps_ && gen_->link->is_any_rank_in_section();
    if (is_in_section || gap > longest_gap) activity.note_progress(gap);

    const auto [last_progress, awaited, device_wait_begun, step_ended] = activity.look();
    const seconds quiet = last_tick_ - last_progress;
    cover_work_between_steps(awaited ? std::nullopt : step_ended, quiet);
    was_waiting_ = awaited.has_value();
    is_overdue_ = quiet > allowance_.load() / 2;
    const auto limit = awaited ? allowance_.load() : gen_->job->rules.hang_timeout;
    if (quiet <= limit) return std::nullopt;
    if (!awaited) return fmt::format("no collective or commit in {:.3g} s", limit.count());
    return fmt::format("{} timed out after {:.3g} s", *awaited, limit.count());
  }

  /// Work between two steps, such as an evaluation, says nothing of how long a step takes. So well
  /// before the others give up on this rank, a section is declared for it. That ends in time for
  /// a hang there to be found a hang timeout after the commit.
  void cover_work_between_steps(std::optional<instant> step_ended, seconds quiet) {
    const auto allowance = allowance_.load();
    if (!step_ended || quiet <= allowance / 4) return between_steps_.reset();
    const auto left = gen_->job->rules.hang_timeout - allowance - elapsed_since(*step_ended);
    // It is kept until the protocol has seen it expire, or it would count as this rank's progress.
    if (left < -longest_gap) {
      between_steps_.reset();
    } else if (left > seconds{0} && !between_steps_) {
      between_steps_ = gen_->section("work between steps", left);
    }
  }

  void check_aborts() {
    if (!stopped_at_) {
      stopped_at_ = clock::now();
      // An abort can take long, and a rank that was waiting is not the one that others waited for.
      if (was_waiting_) gen_->link->mark_responsive();
      dumper_->conclude(gen_->view, has_ended_in_stall());
    }
    gen_->traffic.start_aborts();
    auto cause = gen_->traffic.foreign().overdue_abort();
    const auto begun = gen_->activity.look().device_wait_begun;
    if (!cause && begun &&
        elapsed_since(std::max(*begun, *stopped_at_)) > gen_->job->rules.abort_timeout) {
      cause = "the step's work on the device did not end although all traffic was aborted";
    }
    if (cause && !std::exchange(has_given_up_, true)) gen_->give_up(*cause);
  }

  generation_state* gen_;
  hang_dumper* dumper_;
  std::atomic<seconds> allowance_;

  // Only the watchdog's thread uses these.
  instant last_tick_ = clock::now();
  std::uint64_t calls_ = 0;
  bool was_waiting_ = false;
  bool is_overdue_ = false;  ///< Half of the time that makes a stall has passed.
  bool was_overdue_ = false;
  bool has_stalled_ = false;
  bool has_given_up_ = false;
  std::optional<instant> stopped_at_;
  std::optional<registration> between_steps_;

  periodic_timer timer_;
  std::stop_callback<std::function<void()>> on_stop_;
};

}  // namespace stint::detail
