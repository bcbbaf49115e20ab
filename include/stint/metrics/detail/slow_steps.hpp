#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <map>
#include <ranges>
#include <string>
#include <utility>
#include <vector>

#include <stint/core/event.hpp>
#include <stint/metrics/detail/stretch.hpp>
#include <stint/metrics/event_queries.hpp>
#include <stint/metrics/run_summary.hpp>

namespace stint {

template <class Io>
void fields(Io io, slowdown& self) {
  io("cause", self.cause);
  io("rank", self.rank);
  io("host", self.host);
  io("generation", self.generation);
  io("first_step", self.first_step);
  io("last_step", self.last_step);
  io("begin", self.begin);
  io("end", self.end);
  io("steps", self.steps);
  io("ideal_seconds", self.ideal_seconds);
  io("lost_seconds", self.lost_seconds);
  io("lost", self.lost);
}

namespace detail {

/// Finds the time that steps have taken beyond the run's best sustained pace for the same work.
///
/// Steps gather in a window, and windows of about one pace merge into a stretch. A stretch is
/// judged as late as bounded memory allows, so that a better pace which comes later also counts
/// against it.
class slow_step_detector {
 public:
  /// Takes a stretch of one step, and its event.
  void add(stretch one, const event& step) {
    const auto phase = step.number("phase");
    if (one.generation != window_.generation || phase != phase_) end_window();
    phase_ = phase;
    // A step's event names the slowest rank of the step before.
    if (const auto* host = step.find<std::string>("slowest_host")) {
      one.named = last_waiting_;
      one.slowest_rank.add(count_in(step, "slowest_rank"), last_waiting_);
      one.slowest_host.add(*host, last_waiting_);
    }
    last_waiting_ = one.waiting;
    flops_ += step.number("flops");
    samples_ += step.number("samples");
    work_ += step.number("work");
    if (window_.steps > 0) {
      window_.extend(one);
    } else {
      window_ = std::move(one);
    }
    if (window_.steps >= window_steps && window_.working >= window_seconds) end_window();
  }

  /// Later steps are of another program or model, and are not compared with those so far.
  void note_upgrade() {
    end_window();
    ++upgrades_;
  }

  /// The abandoned steps are no longer lost to slowness, but still show what pace is possible.
  void abandon_after(std::int64_t step) {
    end_window();
    end_stretch();
    std::erase_if(stretches_, [&](const stretch& each) { return each.first_step > step; });
    if (!stretches_.empty() && stretches_.back().last_step > step)
      stretches_.back().cut_after(step);
    if (step >= judged_through_) return;
    const double kept = static_cast<double>(step) / static_cast<double>(judged_through_);
    for (auto& [cause, lost] : lost_) lost *= kept;
    std::erase_if(slowdowns_, [&](const slowdown& each) { return each.first_step > step; });
    judged_through_ = step;
  }

  /// Ends the detection, and moves what was lost out of the run's productive time.
  void fill_in(run_summary& run) {
    end_window();
    end_stretch();
    for (const auto& each : stretches_) judge(each);
    end_slowdown();
    double total = 0;
    for (const auto& [cause, lost] : lost_) total += lost;
    const double share = total > run.productive && total > 0 ? run.productive / total : 1;
    for (const auto& [cause, lost] : lost_) run.slow_steps[cause] = share * lost;
    run.badput["slow_steps"] = share * total;
    run.productive -= share * total;
    run.slowdowns = std::move(slowdowns_);
  }

  template <class Io>
  friend void fields(Io io, slow_step_detector& self) {
    io("window", self.window_);
    io("last_waiting", self.last_waiting_);
    io("phase", self.phase_);
    io("flops", self.flops_);
    io("samples", self.samples_);
    io("work", self.work_);
    io("upgrades", self.upgrades_);
    io("open", self.open_);
    io("stretches", self.stretches_);
    io("best", self.best_);
    io("judged_through", self.judged_through_);
    io("lost", self.lost_);
    io("slowdowns", self.slowdowns_);
    io("is_slow", self.is_slow_);
  }

 private:
  // A window has at least this many steps and seconds. A pace is sustained if it lasts twice as
  // long.
  static constexpr double window_steps = 16;
  static constexpr double window_seconds = 0.5;
  static constexpr double same_work = 1.02;     ///< The ratio within which amounts can be alike.
  static constexpr double same_pace = 0.025;    ///< The share by which a stretch's windows differ.
  static constexpr double slower_pace = 0.05;   ///< The share from which a stretch is slow.
  static constexpr double standard_errors = 3;  ///< What jitter may explain.
  static constexpr std::size_t most_stretches = 128;
  static constexpr std::size_t most_slowdowns = 32;

  static double margin_of(double jitter, double steps) {
    return standard_errors * jitter / std::sqrt(steps);
  }

  /// The pace that a stretch has surely had, with its stalls. The worst rank's stall can overlap
  /// the others' work, so the working time alone can be shorter than any step could be.
  static double proven_pace(const stretch& part) {
    return (part.working + part.stalls) / part.steps + margin_of(part.jitter(), part.steps);
  }

  std::string kind_of_window() const {
    auto kind = std::to_string(upgrades_);
    for (const double exact : {window_.ranks, phase_}) kind += " " + std::to_string(exact);
    for (const double sum : {flops_, samples_, work_}) {
      const double mean = std::clamp(sum / window_.steps, 1e-9, 1e99);
      kind += " " + std::to_string(std::lround(std::log(mean) / std::log(same_work)));
    }
    return kind;
  }

  static bool is_held_up(const stretch& part) {
    return part.named > slower_pace * part.working && part.has_slowest_host();
  }

  static bool have_same_slowest(const stretch& one, const stretch& other) {
    return one.spans_hosts ? one.slowest_host.candidate == other.slowest_host.candidate
                           : one.slowest_rank.candidate == other.slowest_rank.candidate;
  }

  /// The calmer of the two sets the margin, or a stall would excuse itself.
  bool continues_stretch() const {
    if (open_.steps == 0 || open_.generation != window_.generation || open_.kind != window_.kind)
      return false;
    if (is_held_up(open_) && is_held_up(window_) && !have_same_slowest(open_, window_))
      return false;
    const double jitter = std::min(open_.jitter(), window_.jitter());
    return std::abs(window_.pace() - open_.pace()) <=
           same_pace * open_.pace() + margin_of(jitter, std::min(window_.steps, open_.steps));
  }

  void end_window() {
    if (window_.steps == 0) return;
    window_.kind = kind_of_window();
    if (continues_stretch()) {
      open_.extend(window_);
    } else {
      end_stretch();
      open_ = window_;
    }
    window_ = {};
    flops_ = samples_ = work_ = 0;
  }

  void end_stretch() {
    if (open_.steps == 0) return;
    stretches_.push_back(std::exchange(open_, {}));
    note_pace();
    if (stretches_.size() <= most_stretches) return;
    judge(stretches_.front());
    stretches_.erase(stretches_.begin());
  }

  /// The slowest of the latest stretches that together last long enough, so that a run whose pace
  /// keeps changing also has a best one. Null if the same work has not gone on for that long.
  const stretch* sustained_stretch() const {
    const stretch* slowest = &stretches_.back();
    double steps = 0;
    double working = 0;
    for (const auto& each : std::views::reverse(stretches_)) {
      if (each.kind != slowest->kind) break;
      if (proven_pace(each) > proven_pace(*slowest)) slowest = &each;
      steps += each.steps;
      working += each.working;
      if (steps >= 2 * window_steps && working >= 2 * window_seconds) return slowest;
    }
    return nullptr;
  }

  void note_pace() {
    const auto known = std::ranges::find(best_, stretches_.back().kind, &stretch::kind);
    const auto* sustained = sustained_stretch();
    if (known != best_.end()) {
      if (sustained != nullptr && proven_pace(*sustained) < proven_pace(*known))
        *known = *sustained;
      std::rotate(known, known + 1, best_.end());
    } else if (sustained != nullptr) {
      best_.push_back(*sustained);
      if (best_.size() > most_stretches + 1) best_.erase(best_.begin());
    }
  }

  /// Names the part of the step that has grown the most.
  static std::string cause_of(const stretch& slow, const stretch& best) {
    if (slow.timed == 0 || best.timed == 0 || slow.ranks < 2) return "job";
    const auto growth = [&](double stretch::* part) {
      return slow.*part / slow.timed - best.*part / best.timed;
    };
    const double of_slowest = growth(&stretch::compute) + growth(&stretch::waiting);
    if (growth(&stretch::communication) > of_slowest) return "link";
    // Ranks with uneven work wait longer for each other when all of them slow down alike.
    const double in_proportion =
        best.compute > 0 ? std::max(0.0, growth(&stretch::compute)) * best.waiting / best.compute
                         : 0;
    if (growth(&stretch::waiting) - in_proportion < of_slowest / 3) return "job";
    return !slow.names_slowest() || slow.has_slowest_host() ? "rank" : "data";
  }

  void judge(const stretch& part) {
    judged_through_ = part.last_step;
    const auto best = std::ranges::find(best_, part.kind, &stretch::kind);
    if (best == best_.end()) return end_slowdown();
    const double jitter = best->jitter();
    const double excess = part.pace() - best->pace();
    if (excess <=
        slower_pace * best->pace() + margin_of(jitter, best->steps) + margin_of(jitter, part.steps))
      return end_slowdown();
    slowdown found{.cause = cause_of(part, *best),
                   .generation = part.generation,
                   .first_step = part.first_step,
                   .last_step = part.last_step,
                   .begin = part.begin,
                   .end = part.end,
                   .steps = part.steps,
                   .ideal_seconds = best->pace() * part.steps,
                   .lost_seconds = excess * part.steps,
                   .lost = excess * part.steps * part.ranks};
    if (found.cause == "rank" && part.has_slowest_host()) found.host = part.slowest_host.candidate;
    if (found.cause == "rank" && part.has_slowest_rank()) found.rank = part.slowest_rank.candidate;
    lost_[found.cause] += found.lost;
    add_slowdown(std::move(found));
  }

  void add_slowdown(slowdown next) {
    const bool goes_on = is_slow_ && !slowdowns_.empty() && slowdowns_.back().cause == next.cause &&
                         slowdowns_.back().host == next.host &&
                         slowdowns_.back().generation == next.generation;
    if (!goes_on) {
      end_slowdown();
      slowdowns_.push_back(std::move(next));
      is_slow_ = true;
      return;
    }
    auto& last = slowdowns_.back();
    if (next.lost > last.lost) last.rank = next.rank;
    last.last_step = next.last_step;
    last.end = next.end;
    last.steps += next.steps;
    last.ideal_seconds += next.ideal_seconds;
    last.lost_seconds += next.lost_seconds;
    last.lost += next.lost;
  }

  /// Keeps the slowdowns that are worth a person's attention: the latest, and the costliest.
  void end_slowdown() {
    if (!std::exchange(is_slow_, false) || slowdowns_.empty()) return;
    const auto& last = slowdowns_.back();
    if (last.lost_seconds < std::max(1.0, 3 * last.ideal_seconds / last.steps))
      slowdowns_.pop_back();
    if (slowdowns_.size() <= most_slowdowns) return;
    slowdowns_.erase(
        std::ranges::min_element(slowdowns_.begin(), slowdowns_.end() - 1, {}, &slowdown::lost));
  }

  stretch window_;
  double last_waiting_ = 0;
  double phase_ = 0;
  // The window's sums.
  double flops_ = 0;
  double samples_ = 0;
  double work_ = 0;
  std::int64_t upgrades_ = 0;
  stretch open_;                    ///< The stretch that the window may continue.
  std::vector<stretch> stretches_;  ///< Those that have yet to be judged.
  std::vector<stretch> best_;       ///< One of each kind. The kind that was seen last comes last.
  std::int64_t judged_through_ = 0;
  std::map<std::string, double> lost_{{"rank", 0}, {"link", 0}, {"data", 0}, {"job", 0}};
  std::vector<slowdown> slowdowns_;
  bool is_slow_ = false;  ///< Whether the next stretch may continue the last slowdown.
};

}  // namespace detail
}  // namespace stint
