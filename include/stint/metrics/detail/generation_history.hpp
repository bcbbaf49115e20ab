#pragma once

#include <fmt/core.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <string>
#include <utility>
#include <vector>

#include <stint/metrics/event_queries.hpp>
#include <stint/metrics/incident.hpp>
#include <stint/metrics/run_summary.hpp>

namespace stint::detail {

/// What the ends of generations have cost a run so far.
struct recovery_losses {
  double rank_seconds = 0;
  std::int64_t repeated_steps = 0;

  static recovery_losses in(const run_summary& run) {
    recovery_losses total{0, run.repeated_steps};
    for (const auto* cause : {"startup", "detection", "regrouping", "restore", "repeated_work",
                              "missing_ranks", "between_restarts"})
      total.rank_seconds += run.badput.at(cause);
    return total;
  }
};

/// Remembers how each generation began, to tell what came of an incident that ended an earlier one.
class generation_history {
 public:
  /// `so_far` is the ledger before the event.
  void add(const event& entry, const run_summary& so_far) {
    const bool is_restore = entry.name == "restore";
    if ((is_restore || entry.name == "generation") &&
        (records_.empty() || entry.generation > records_.back().generation)) {
      records_.push_back({.generation = entry.generation, .before = recovery_losses::in(so_far)});
    }
    if (records_.empty() || entry.generation != records_.back().generation) return;
    auto& last = records_.back();
    if (entry.name == "finish") last.has_finished = entry.text("status") != "preempted";
    if (entry.name == "generation") {
      const auto* members = entry.find<std::vector<member>>("members");
      last.ranks = members != nullptr ? std::ssize(*members) : 0;
      last.wanted = count_in(entry, "wanted");
    }
    if (!is_restore) return;
    last.ranks = count_in(entry, "ranks");
    last.wanted = std::max(last.wanted, count_in(entry, "wanted"));
    last.step = count_in(entry, "step");
    last.source = entry.text("source");
  }

  void keep_latest(std::size_t count) {
    if (records_.size() > count)
      records_.erase(records_.begin(), records_.end() - static_cast<std::ptrdiff_t>(count));
  }

  /// Closing the ledger charges the time after the last step, which follows from the last incident.
  void close(const recovery_losses& before_closing, const recovery_losses& after_closing) {
    before_closing_ = before_closing;
    after_closing_ = after_closing;
  }

  std::size_t size() const { return records_.size(); }

  bool is_still_training(std::int64_t generation) const {
    return !records_.empty() && records_.back().generation == generation &&
           !records_.back().has_finished;
  }

  /// Adds the cost and the course of the recovery from an incident that has ended its generation.
  /// The recovery lasts until the job has all its ranks, finishes, or has its next such incident.
  void add_recovery(incident& to, const std::function<bool(std::int64_t)>& has_incident) const {
    const auto own = std::ranges::find(records_, to.generation, &record::generation);
    if (own == records_.end() || (own->has_finished && to.kind != "command")) return;
    auto last = own;
    bool has_restored = false;
    bool is_over = false;
    while (!is_over && last + 1 != records_.end()) {
      ++last;
      const bool is_whole = last->ranks >= last->wanted && !last->source.empty();
      if (!last->source.empty() && (!std::exchange(has_restored, true) || is_whole))
        to.actions.push_back(describe(*last));
      is_over = is_whole || last->has_finished || has_incident(last->generation);
    }
    const auto& from = before(own + 1);
    const bool is_latest = last + 1 == records_.end();
    const auto& until = is_latest && !is_over ? after_closing_ : before(last + 1);
    to.lost = until.rank_seconds - from.rank_seconds;
    to.lost_seconds = to.lost / static_cast<double>(std::max<std::int64_t>(own->wanted, 1));
    to.repeated_steps = until.repeated_steps - from.repeated_steps;
    if (is_over) return;
    to.to_do.push_back(
        has_restored
            ? fmt::format(
                  "The job has {} of its {} ranks. Unless a replacement is on its way, bring "
                  "the host back or add another.",
                  last->ranks, last->wanted)
            : "The job has not trained since. If it is no longer running, the same command resumes "
              "it.");
  }

  template <class Io>
  friend void fields(Io io, generation_history& self) {
    io("records", self.records_);
  }

 private:
  struct record {
    std::int64_t generation = 0;
    recovery_losses before{};  ///< Without what it took to form this generation.
    std::int64_t ranks = 0;
    std::int64_t wanted = 0;
    std::int64_t step = 0;
    std::string source{};  ///< Empty if it has not restored.
    bool has_finished = false;

    template <class Io>
    friend void fields(Io io, record& self) {
      io("generation", self.generation);
      io("lost_before", self.before.rank_seconds);
      io("repeated_before", self.before.repeated_steps);
      io("ranks", self.ranks);
      io("wanted", self.wanted);
      io("step", self.step);
      io("source", self.source);
      io("has_finished", self.has_finished);
    }
  };

  static std::string describe(const record& next) {
    return fmt::format("went on from step {} on {} of {} ranks, with state from {}", next.step,
                       next.ranks, next.wanted, next.source);
  }

  const recovery_losses& before(std::vector<record>::const_iterator next) const {
    return next != records_.end() ? next->before : before_closing_;
  }

  std::vector<record> records_;
  recovery_losses before_closing_;
  recovery_losses after_closing_;
};

}  // namespace stint::detail
