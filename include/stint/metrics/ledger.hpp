#pragma once

#include <algorithm>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include <stint/core/event.hpp>

namespace stint {

/// The seconds that one change of membership took.
struct recovery_time {
  std::int64_t generation = 0;
  double detection = 0;  ///< From the last step until the roll call had named the culprits.
  double regrouping = 0;
  double restore = 0;

  double total() const { return detection + regrouping + restore; }
};

/// Where a run's time went. Times are rank-seconds, and the job is taken to own its wanted ranks
/// from the start of its first process to its last event.
struct run_summary {
  double allocated = 0;
  double productive = 0;  ///< On steps that are part of the final state.
  std::map<std::string, double> badput{};
  /// Over the productive steps; nothing unless they gave their FLOPs and the job its peak.
  std::optional<double> mfu{};

  double wall_seconds = 0;
  std::int64_t steps = 0;
  std::int64_t repeated_steps = 0;
  std::int64_t generations = 0;
  std::int64_t faults = 0;
  std::int64_t checkpoints = 0;
  std::int64_t missed_saves = 0;  ///< Those that were due while the one before was late or lost.
  std::int64_t worst_lag = 0;     ///< The most steps that the newest checkpoint was then behind.
  std::vector<recovery_time> recoveries{};

  double goodput() const { return allocated > 0 ? productive / allocated : 0; }
};

namespace detail {

/// Walks the events, and books the time before each to a cause.
class ledger {
 public:
  void add(const event& news) {
    if (news.name == "generation") begin_generation(news);
    if (news.name == "restore") restore(news);
    if (news.name == "step") step(news);
    if (news.name == "finish") finish(news);
    if (news.name == "checkpoint" && news.text("status") == "durable") ++summary_.checkpoints;
    if (news.name == "command" && news.text("name") == "rollback" && news.text("refused").empty()) {
      rolled_back_to_ = static_cast<std::int64_t>(news.number("step"));
    }
    if (news.name == "lag") {
      ++summary_.missed_saves;
      summary_.worst_lag = std::max(summary_.worst_lag, std::int64_t(news.number("steps")));
    }
    if (news.name == "fault") {
      ++summary_.faults;
      fault_time_ = news.time;
    }
  }

  run_summary close() && {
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
    return std::move(summary_);
  }

 private:
  struct surviving_step {
    std::int64_t number;
    double rank_seconds;
    double flops;
    double peak_flops;
  };

  /// Moves the clock to `time`, and gives the seconds that passed.
  double advance(double time) {
    const double passed = std::max(0.0, time - clock_);
    clock_ += passed;
    summary_.wall_seconds += passed;
    summary_.allocated += passed * wanted_;
    return passed;
  }

  void book(const std::string& cause, double time) {
    summary_.badput[cause] += advance(time) * wanted_;
  }

  void begin_generation(const event& news) {
    const auto* members = news.find<std::vector<member>>("members");
    ranks_ = members != nullptr ? static_cast<double>(members->size()) : 0;
    const auto started = news.number("started", news.time);
    if (idle_) clock_ = std::max(clock_, started);
    if (!idle_ && started > clock_) {
      book("between_restarts", started);
      starting_ = true;
    }
    idle_ = false;
    wanted_ = std::max(ranks_, news.number("wanted"));
    if (!starting_) {
      const double passed = std::max(0.0, news.time - clock_);
      const double detection = std::clamp(fault_time_ - clock_, 0.0, passed);
      summary_.recoveries.push_back({news.generation, detection, passed - detection});
    }
    book(starting_ ? "startup" : "regrouping", news.time);
    ++summary_.generations;
  }

  void restore(const event& news) {
    if (auto& all = summary_.recoveries; !all.empty() && all.back().generation == news.generation) {
      all.back().restore = std::max(0.0, news.time - clock_);
    }
    book(std::exchange(starting_, false) ? "startup" : "restore", news.time);
    peak_ = news.number("peak_flops");
    generation_ = news.generation;
    rolled_back_to_.reset();
    abandon_after(static_cast<std::int64_t>(news.number("step")));
  }

  void abandon_after(std::int64_t step) {
    for (; !steps_.empty() && steps_.back().number > step; steps_.pop_back()) {
      summary_.badput["repeated_work"] += steps_.back().rank_seconds;
      ++summary_.repeated_steps;
    }
  }

  void step(const event& news) {
    // A frozen coordinator can wake and log a step that the others have long since redone.
    if (news.generation < generation_) return;
    const auto number = static_cast<std::int64_t>(news.number("step"));
    abandon_after(number - 1);
    const double passed = advance(news.time);
    const double stalled = std::clamp(news.number("blocked_s"), 0.0, passed);
    const double working = (passed - stalled) * ranks_;
    summary_.badput["checkpoint_stall"] += stalled * wanted_;
    summary_.badput["missing_ranks"] += (passed - stalled) * (wanted_ - ranks_);
    steps_.push_back({number, working, news.number("flops"), working * peak_});
  }

  /// The pause between a finished run and its continuation belongs to neither.
  void finish(const event& news) {
    book("other", news.time - news.number("blocked_s"));
    book("checkpoint_stall", news.time);
    idle_ = starting_ = true;
  }

  run_summary summary_;
  std::vector<surviving_step> steps_;
  std::int64_t generation_ = 0;
  std::optional<std::int64_t> rolled_back_to_;  ///< Until a restore says where the run went on.
  double clock_ = 0;
  double fault_time_ = 0;
  double wanted_ = 0;
  double ranks_ = 0;
  double peak_ = 0;
  bool idle_ = true;
  bool starting_ = true;
};

}  // namespace detail

/// `events` are in order of time, as `read_events` gives them.
inline run_summary summarise(const std::vector<event>& events) {
  detail::ledger books;
  for (const auto& news : events) books.add(news);
  return std::move(books).close();
}

}  // namespace stint
