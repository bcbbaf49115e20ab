#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include <stint/core/detail/hash.hpp>
#include <stint/metrics/detail/exposed_communication.hpp>
#include <stint/metrics/detail/slow_steps.hpp>
#include <stint/metrics/detail/step_history.hpp>
#include <stint/metrics/event_queries.hpp>
#include <stint/metrics/run_summary.hpp>

namespace stint::detail {

/// Builds a `run_summary` from a run's events in order. The time before each event is charged to
/// training or to one cause of badput, as docs/metrics.md defines them.
class goodput_accounting {
 public:
  goodput_accounting() {
    for (const auto* cause :
         {"startup", "data_wait", "checkpoint_stall", "detection", "regrouping", "restore",
          "repeated_work", "missing_ranks", "between_restarts", "slow_steps", "other"}) {
      summary_.badput[cause] = 0;
    }
  }

  void add(double time, const event& entry, const rewind_targets* targets = nullptr) {
    if (entry.name == "step") return step(time, entry, targets);
    if (entry.name == "generation") begin_generation(time, entry);
    if (entry.name == "restore") restore(time, entry);
    if (entry.name == "finish") finish(time, entry);
    if (entry.name == "upgrade") slow_steps_.note_upgrade();
    if (entry.name == "checkpoint" && entry.text("status") == "durable") ++summary_.checkpoints;
    if (is_rollback(entry)) rolled_back_to_ = count_in(entry, "step");
    if (entry.name == "lag") {
      ++summary_.missed_saves;
      summary_.worst_lag = std::max(summary_.worst_lag, count_in(entry, "steps"));
    }
    if (entry.name == "fault") {
      ++summary_.faults;
      fault_time_ = time;
    }
    if (entry.name == "fault" || entry.name == "waiting" || entry.name == "dump")
      last_trouble_ = std::max(last_trouble_, time);
  }

  /// Ends the accounting. Only `is_exact` may follow.
  run_summary close(std::optional<double> until) {
    if (const double end = std::max(last_trouble_, until.value_or(0)); !is_idle_ && end > clock_) {
      if (fault_time_) charge("detection", *fault_time_);
      if (is_starting_) charge("between_restarts", end);
      charge(fault_time_ ? "missing_ranks" : "other", end);
    }
    if (rolled_back_to_) abandon_after(*rolled_back_to_);
    const auto& total = steps_.newest();
    summary_.productive = total.rank_seconds;
    slow_steps_.fill_in(summary_);
    if (total.flops > 0 && total.peak_flops > 0 && summary_.productive > 0)
      summary_.mfu = total.flops / total.peak_flops * (total.rank_seconds / summary_.productive);
    summary_.steps = steps_.step();
    if (split_steps_ > 0) {
      summary_.mean_step = {split_.compute / split_steps_, split_.communication / split_steps_,
                            split_.waiting / split_steps_};
    }
    exposed_.fill_in(summary_);
    return std::move(summary_);
  }

  /// The totals up to the last event, but for those that `close` works out.
  const run_summary& so_far() const { return summary_; }

  /// False if the run went back to a step that was no longer remembered.
  bool is_exact() const { return is_exact_; }

  /// All that later totals depend on, which leaves out the timeline and the recoveries.
  template <class Io>
  friend void fields(Io io, goodput_accounting& self) {
    auto& run = self.summary_;
    io("allocated", run.allocated);
    io("badput", run.badput);
    io("idle_spares", run.idle_spares);
    io("wall_seconds", run.wall_seconds);
    io("repeated_steps", run.repeated_steps);
    io("generations", run.generations);
    io("faults", run.faults);
    io("checkpoints", run.checkpoints);
    io("missed_saves", run.missed_saves);
    io("worst_lag", run.worst_lag);
    io("steps", self.steps_);
    io("compute", self.split_.compute);
    io("communication", self.split_.communication);
    io("waiting", self.split_.waiting);
    io("split_steps", self.split_steps_);
    io("exposed", self.exposed_);
    io("slow_steps", self.slow_steps_);
    io("spans_hosts", self.spans_hosts_);
    io("generation", self.generation_);
    io("members", self.members_);
    io("rolled_back_to", self.rolled_back_to_);
    io("fault_time", self.fault_time_);
    io("last_trouble", self.last_trouble_);
    io("clock", self.clock_);
    io("wanted", self.wanted_);
    io("ranks", self.ranks_);
    io("spares", self.spares_);
    io("peak", self.peak_);
    io("is_idle", self.is_idle_);
    io("is_starting", self.is_starting_);
    io("steps_made", self.steps_made_);
    io("warm_up", self.warm_up_);
  }

 private:
  /// The sums over the surviving steps up to one of them.
  struct step_totals {
    std::int64_t count = 0;
    double rank_seconds = 0;
    double flops = 0;
    double peak_flops = 0;
    double next_begin = 0;  ///< When the step after it began.

    template <class Io>
    friend void fields(Io io, step_totals& total) {
      io("count", total.count);
      io("rank_seconds", total.rank_seconds);
      io("flops", total.flops);
      io("peak_flops", total.peak_flops);
      io("next_begin", total.next_begin);
    }
  };

  static constexpr const char* training = "training";

  /// Moves the clock to `time`, and gives the seconds that passed.
  double advance(const std::string& cause, double time) {
    const double passed = std::max(0.0, time - clock_);
    auto& timeline = summary_.timeline;
    if (!timeline.empty() && timeline.back().cause == cause && timeline.back().end >= clock_ &&
        timeline.back().generation == generation_) {
      timeline.back().end = clock_ + passed;
    } else if (passed > 0) {
      timeline.push_back({cause, generation_, clock_, clock_ + passed});
    }
    clock_ += passed;
    summary_.wall_seconds += passed;
    summary_.allocated += passed * wanted_;
    // Spares that wait only for want of a whole replica count as missing ranks.
    summary_.idle_spares += passed * std::max(0.0, spares_ - (wanted_ - ranks_));
    return passed;
  }

  double charge(const std::string& cause, double time) {
    const double passed = advance(cause, time);
    summary_.badput[cause] += passed * wanted_;
    return passed;
  }

  void begin_generation(double time, const event& entry) {
    if (entry.generation < generation_) return;
    auto members = members_in(entry);
    const double started = time - (entry.time - entry.number("started", entry.time));
    if (is_idle_) clock_ = summary_.generations == 0 ? started : std::max(clock_, started);
    const bool goes_on = has_survivor(members) || entry.fields.contains("previous");
    if (!std::exchange(is_idle_, false) && started > clock_ && !goes_on) {
      spares_ = 0;
      charge("between_restarts", started);
      is_starting_ = true;
    }
    const auto fault = std::exchange(fault_time_, std::nullopt);
    if (!is_starting_) {
      const double detection = fault ? charge("detection", *fault) : 0;
      summary_.recoveries.push_back(
          {entry.generation, detection, charge("regrouping", time), 0, fault.has_value()});
    }
    generation_ = entry.generation;
    members_ = std::move(members);
    spans_hosts_ = has_several_hosts(entry);
    ranks_ = static_cast<double>(members_.size());
    wanted_ = std::max(ranks_, entry.number("wanted"));
    spares_ = entry.number("spares");
    if (is_starting_) charge("startup", time);
    ++summary_.generations;
    steps_made_ = 0;
  }

  /// A number for each process, sorted.
  static std::vector<std::uint64_t> members_in(const event& entry) {
    std::vector<std::uint64_t> processes;
    const auto* members = entry.find<std::vector<member>>("members");
    if (members == nullptr) return processes;
    for (const auto& each : *members) {
      processes.push_back(hash_of(std::as_bytes(std::span{each.host})) +
                          static_cast<std::uint64_t>(each.pid));
    }
    std::ranges::sort(processes);
    return processes;
  }

  static bool has_several_hosts(const event& entry) {
    const auto* members = entry.find<std::vector<member>>("members");
    return members != nullptr && std::ranges::any_of(*members, [&](const member& each) {
             return each.host != members->front().host;
           });
  }

  bool has_survivor(const std::vector<std::uint64_t>& members) const {
    return std::ranges::any_of(
        members, [&](std::uint64_t each) { return std::ranges::binary_search(members_, each); });
  }

  void restore(double time, const event& entry) {
    if (entry.generation < generation_) return;
    if (is_idle_ || entry.generation > generation_) {  // Its `generation` event is lost.
      begin_generation(time - entry.number("seated_s"), entry);
      ranks_ = entry.number("ranks");
    }
    warm_up_ = std::exchange(is_starting_, false) ? "startup" : "restore";
    const double took = charge(warm_up_, time);
    if (auto& all = summary_.recoveries; !all.empty() && all.back().generation == generation_) {
      all.back().restore = took;
    }
    peak_ = entry.number("peak_flops");
    rolled_back_to_.reset();
    abandon_after(count_in(entry, "step"));
  }

  void abandon_after(std::int64_t step) {
    const auto before = steps_.newest();
    is_exact_ = steps_.abandon_after(step) && is_exact_;
    slow_steps_.abandon_after(step);
    const auto& after = steps_.newest();
    if (after.count == before.count) return;
    summary_.badput["repeated_work"] += before.rank_seconds - after.rank_seconds;
    summary_.repeated_steps += before.count - after.count;
    mark_as_repeated(after.next_begin);
  }

  void mark_as_repeated(double since) {
    auto& timeline = summary_.timeline;
    auto first = std::ranges::upper_bound(timeline, since, {}, &run_summary::period::end);
    if (first != timeline.end() && first->begin < since) {
      auto kept = *first;
      kept.end = first->begin = since;
      first = std::next(timeline.insert(first, kept));
    }
    for (; first != timeline.end(); ++first) {
      if (first->cause == training) first->cause = "repeated_work";
    }
  }

  /// The stalls that an event reports, by cause, capped at the time since the previous event.
  std::vector<std::pair<std::string, double>> delays_in(const event& entry, double time) const {
    std::vector<std::pair<std::string, double>> delays;
    double left = std::max(0.0, time - clock_);
    for (const auto& [field, value] : entry.fields) {
      auto cause = field.starts_with("section.") ? field : "";
      if (field == "blocked_s") cause = "checkpoint_stall";
      if (field == "data_wait_s") cause = "data_wait";
      if (cause.empty()) continue;
      left -= delays.emplace_back(cause, std::clamp(entry.number(field), 0.0, left)).second;
    }
    return delays;
  }

  void step(double time, const event& entry, const rewind_targets* targets) {
    // A frozen coordinator can wake and log a step that the others have long since redone.
    if (is_idle_ || entry.generation < generation_) return;
    const auto number = count_in(entry, "step");
    if (steps_made_ == 0) abandon_after(number - 1);
    if (steps_made_ > 0 && !steps_.empty() && steps_.step() == number) return;
    is_starting_ = false;
    spares_ = entry.number("spares");
    const bool is_settled = fault_time_ && time > *fault_time_;
    if (is_settled) time = end_of_settled_step();
    // The time of a step whose line is torn goes to the next.
    const bool shows_pace = steps_made_ > 0 && !is_settled && steps_.step() == number - 1;
    const double begin = clock_;
    const auto delays = delays_in(entry, time);
    double working = advance(training, time);
    for (const auto& [cause, lost] : delays) {
      summary_.badput[cause] += lost * wanted_;
      working -= lost;
    }
    summary_.badput["missing_ranks"] += working * (wanted_ - ranks_);
    if (++steps_made_ == 2) charge_warm_up(working * ranks_);
    auto& total = steps_.newest();
    total.next_begin = begin;
    steps_.push(number,
                {total.count + 1, total.rank_seconds + working * ranks_,
                 total.flops + entry.number("flops"), total.peak_flops + working * ranks_ * peak_},
                targets);
    const auto parts = steps_made_ > 1 ? split(working, entry) : std::nullopt;
    exposed_.add(entry);
    const bool has_section = std::ranges::any_of(
        delays, [](const auto& each) { return each.first.starts_with("section."); });
    // A skipped step has no update, and a section's time is known only to 1%.
    if (shows_pace && !has_section && !entry.fields.contains("status"))
      note_pace(entry, begin, working, parts);
  }

  void note_pace(const event& entry, double begin, double working,
                 const std::optional<run_summary::step_split>& parts) {
    const auto number = steps_.step();
    const auto [compute, communication, waiting] = parts.value_or(run_summary::step_split{});
    slow_steps_.add({.generation = generation_,
                     .first_step = number,
                     .last_step = number,
                     .begin = begin,
                     .end = clock_,
                     .ranks = ranks_,
                     .spans_hosts = spans_hosts_,
                     .steps = 1,
                     .working = working,
                     .squares = working * working,
                     .stalls = clock_ - begin - working,
                     .timed = parts ? 1.0 : 0.0,
                     .compute = compute,
                     .waiting = waiting,
                     .communication = communication},
                    entry);
  }

  /// A step whose vote a fault has cut short is logged only after the regrouping, but its work had
  /// ended before the fault was detected. It is taken to have been as long as the mean.
  double end_of_settled_step() {
    const auto& total = steps_.newest();
    const double mean =
        total.count > 0 ? total.rank_seconds / static_cast<double>(total.count) / ranks_ : 0;
    return clock_ + std::min(mean, (*fault_time_ - clock_) / 2);
  }

  /// A generation's first step also opens links and touches memory. What it took beyond the second
  /// step, which took `usual` rank-seconds, is charged to start-up or restore.
  void charge_warm_up(double usual) {
    if (steps_.empty()) return;
    auto& total = steps_.newest();
    const auto& before = steps_.previous();
    const double first = total.rank_seconds - before.rank_seconds;
    if (first < 1.5 * usual) return;
    summary_.badput[warm_up_] += first - usual;
    total.rank_seconds = before.rank_seconds + usual;
    total.peak_flops = before.peak_flops + usual * peak_;
  }

  /// Divides a step into its parts, if its ranks were timed, and adds them to the run's.
  std::optional<run_summary::step_split> split(double working, const event& entry) {
    if (!entry.fields.contains("compute_s")) return std::nullopt;
    const double compute = std::min(entry.number("compute_s"), working);
    const double waiting = std::min(entry.number("waiting_s"), working - compute);
    split_.compute += compute;
    split_.waiting += waiting;
    split_.communication += working - compute - waiting;
    ++split_steps_;
    return run_summary::step_split{compute, working - compute - waiting, waiting};
  }

  /// The pause between a finished run and its continuation is not counted, unless a scheduler
  /// preempted the run.
  void finish(double time, const event& entry) {
    if (is_idle_ || entry.generation < generation_) return;
    auto delays = delays_in(entry, time);
    std::ranges::reverse(delays);  // The last checkpoint comes last.
    for (const auto& [cause, lost] : delays) {
      if (cause == "checkpoint_stall") charge("other", time - lost);
      charge(cause, clock_ + lost);
    }
    charge("other", time);
    is_starting_ = true;
    is_idle_ = entry.text("status") != "preempted";
    members_.clear();
  }

  run_summary summary_;
  step_history<step_totals> steps_;
  run_summary::step_split split_;
  double split_steps_ = 0;
  exposed_communication exposed_;
  slow_step_detector slow_steps_;
  bool spans_hosts_ = false;
  std::int64_t generation_ = 0;
  std::vector<std::uint64_t> members_;
  std::optional<std::int64_t> rolled_back_to_;  ///< Until a restore says where the run went on.
  std::optional<double> fault_time_;
  double last_trouble_ = 0;
  double clock_ = 0;
  double wanted_ = 0;
  double ranks_ = 0;
  double spares_ = 0;
  double peak_ = 0;
  bool is_idle_ = true;
  bool is_starting_ = true;
  std::int64_t steps_made_ = 0;  ///< In this generation.
  std::string warm_up_ = "startup";
  bool is_exact_ = true;
};

}  // namespace stint::detail
