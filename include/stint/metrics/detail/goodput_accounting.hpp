#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include <stint/metrics/event_queries.hpp>
#include <stint/metrics/run_summary.hpp>

namespace stint::detail {

/// Walks a run's events in order, and books the time before each to a cause.
class goodput_accounting {
 public:
  goodput_accounting() {
    for (const auto* cause :
         {"startup", "data_wait", "checkpoint_stall", "detection", "regrouping", "restore",
          "repeated_work", "missing_ranks", "between_restarts", "other"}) {
      summary_.badput[cause] = 0;
    }
  }

  void add(double time, const event& news) {
    if (news.name == "generation") begin_generation(time, news);
    if (news.name == "restore") restore(time, news);
    if (news.name == "step") step(time, news);
    if (news.name == "finish") finish(time, news);
    if (news.name == "checkpoint" && news.text("status") == "durable") ++summary_.checkpoints;
    if (is_rollback(news)) rolled_back_to_ = count_in(news, "step");
    if (news.name == "lag") {
      ++summary_.missed_saves;
      summary_.worst_lag = std::max(summary_.worst_lag, count_in(news, "steps"));
    }
    if (news.name == "fault") {
      ++summary_.faults;
      fault_time_ = time;
    }
    if (news.name == "fault" || news.name == "waiting" || news.name == "dump") last_trouble_ = time;
  }

  run_summary close(std::optional<double> until) && {
    if (const double end = std::max(last_trouble_, until.value_or(0)); !is_idle_ && end > clock_) {
      if (fault_time_) book("detection", *fault_time_);
      if (is_starting_) book("between_restarts", end);
      book(fault_time_ ? "missing_ranks" : "other", end);
    }
    if (rolled_back_to_) abandon_after(*rolled_back_to_);
    double flops = 0;
    double peak_flops = 0;
    for (const auto& each : steps_) {
      summary_.productive += each.rank_seconds;
      flops += each.flops;
      peak_flops += each.peak_flops;
    }
    if (flops > 0 && peak_flops > 0) summary_.mfu = flops / peak_flops;
    if (!steps_.empty()) summary_.steps = steps_.back().number;
    if (split_steps_ > 0) {
      summary_.mean_step = {split_.compute / split_steps_, split_.communication / split_steps_,
                            split_.waiting / split_steps_};
    }
    return std::move(summary_);
  }

 private:
  struct surviving_step {
    std::int64_t number;
    double begin;
    double rank_seconds;
    double flops;
    double peak_flops;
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
    // Those that are parked for want of a whole replica count as missing ranks.
    summary_.idle_spares += passed * std::max(0.0, spares_ - (wanted_ - ranks_));
    return passed;
  }

  double book(const std::string& cause, double time) {
    const double passed = advance(cause, time);
    summary_.badput[cause] += passed * wanted_;
    return passed;
  }

  void begin_generation(double time, const event& news) {
    if (news.generation < generation_) return;
    const auto* members = news.find<std::vector<member>>("members");
    const double started = time - (news.time - news.number("started", news.time));
    if (is_idle_) clock_ = summary_.generations == 0 ? started : std::max(clock_, started);
    const bool goes_on = has_survivor(members) || news.fields.contains("previous");
    if (!std::exchange(is_idle_, false) && started > clock_ && !goes_on) {
      spares_ = 0;
      book("between_restarts", started);
      is_starting_ = true;
    }
    const auto fault = std::exchange(fault_time_, std::nullopt);
    if (!is_starting_) {
      const double detection = fault ? book("detection", *fault) : 0;
      summary_.recoveries.push_back(
          {news.generation, detection, book("regrouping", time), 0, fault.has_value()});
    }
    generation_ = news.generation;
    members_ = members;
    ranks_ = members != nullptr ? static_cast<double>(members->size()) : 0;
    wanted_ = std::max(ranks_, news.number("wanted"));
    spares_ = news.number("spares");
    if (is_starting_) book("startup", time);
    ++summary_.generations;
    steps_made_ = 0;
  }

  bool has_survivor(const std::vector<member>* members) const {
    if (members == nullptr || members_ == nullptr) return false;
    return std::ranges::any_of(*members, [&](const member& now) {
      return std::ranges::any_of(*members_, [&](const member& before) {
        return now.pid == before.pid && now.host == before.host;
      });
    });
  }

  void restore(double time, const event& news) {
    if (news.generation < generation_) return;
    if (is_idle_ || news.generation > generation_) {  // Its `generation` event is lost.
      begin_generation(time - news.number("seated_s"), news);
      ranks_ = news.number("ranks");
    }
    warm_up_ = std::exchange(is_starting_, false) ? "startup" : "restore";
    const double took = book(warm_up_, time);
    if (auto& all = summary_.recoveries; !all.empty() && all.back().generation == generation_) {
      all.back().restore = took;
    }
    peak_ = news.number("peak_flops");
    rolled_back_to_.reset();
    abandon_after(count_in(news, "step"));
  }

  void abandon_after(std::int64_t step) {
    std::optional<double> since;
    for (; !steps_.empty() && steps_.back().number > step; steps_.pop_back()) {
      summary_.badput["repeated_work"] += steps_.back().rank_seconds;
      ++summary_.repeated_steps;
      since = steps_.back().begin;
    }
    if (since) mark_as_repeated(*since);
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

  /// What the event says it has lost, up to all of the time since the last.
  std::vector<std::pair<std::string, double>> delays_in(const event& news, double time) const {
    std::vector<std::pair<std::string, double>> delays;
    double left = std::max(0.0, time - clock_);
    for (const auto& [field, value] : news.fields) {
      auto cause = field.starts_with("section.") ? field : "";
      if (field == "blocked_s") cause = "checkpoint_stall";
      if (field == "data_wait_s") cause = "data_wait";
      if (cause.empty()) continue;
      left -= delays.emplace_back(cause, std::clamp(news.number(field), 0.0, left)).second;
    }
    return delays;
  }

  void step(double time, const event& news) {
    // A frozen coordinator can wake and log a step that the others have long since redone.
    if (is_idle_ || news.generation < generation_) return;
    const auto number = count_in(news, "step");
    if (steps_made_ == 0) abandon_after(number - 1);
    if (steps_made_ > 0 && !steps_.empty() && steps_.back().number == number) return;
    is_starting_ = false;
    spares_ = news.number("spares");
    const double begin = clock_;
    const auto delays = delays_in(news, time);
    double working = advance(training, time);
    for (const auto& [cause, lost] : delays) {
      summary_.badput[cause] += lost * wanted_;
      working -= lost;
    }
    summary_.badput["missing_ranks"] += working * (wanted_ - ranks_);
    if (++steps_made_ == 2) book_warm_up(working * ranks_);
    steps_.push_back(
        {number, begin, working * ranks_, news.number("flops"), working * ranks_ * peak_});
    if (steps_made_ > 1 && news.fields.contains("compute_s")) split(working, news);
  }

  /// A generation's first step also opens links and touches memory. Its second shows by how much.
  void book_warm_up(double usual) {
    if (steps_.empty() || steps_.back().rank_seconds < 1.5 * usual) return;
    auto& first = steps_.back();
    summary_.badput[warm_up_] += std::exchange(first.rank_seconds, usual) - usual;
    first.peak_flops = usual * peak_;
  }

  void split(double working, const event& news) {
    const double compute = std::min(news.number("compute_s"), working);
    const double waiting = std::min(news.number("waiting_s"), working - compute);
    split_.compute += compute;
    split_.waiting += waiting;
    split_.communication += working - compute - waiting;
    ++split_steps_;
  }

  /// The pause between a finished run and its continuation belongs to neither. One that a scheduler
  /// has imposed is lost time.
  void finish(double time, const event& news) {
    if (is_idle_ || news.generation < generation_) return;
    auto delays = delays_in(news, time);
    std::ranges::reverse(delays);  // The last checkpoint comes last.
    for (const auto& [cause, lost] : delays) {
      if (cause == "checkpoint_stall") book("other", time - lost);
      book(cause, clock_ + lost);
    }
    book("other", time);
    is_starting_ = true;
    is_idle_ = news.text("status") != "preempted";
    members_ = nullptr;
  }

  run_summary summary_;
  std::vector<surviving_step> steps_;
  run_summary::step_split split_;
  double split_steps_ = 0;
  std::int64_t generation_ = 0;
  const std::vector<member>* members_ = nullptr;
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
  const char* warm_up_ = "startup";
};

}  // namespace stint::detail
