#pragma once

#include <fmt/core.h>

#include <algorithm>
#include <chrono>
#include <functional>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include <stint/metrics/event_log.hpp>
#include <stint/metrics/event_queries.hpp>
#include <stint/metrics/ledger.hpp>

#include "stores.hpp"

namespace report {

inline double unix_now() {
  return stint::seconds{std::chrono::system_clock::now().time_since_epoch()}.count();
}

struct sample {
  std::int64_t step;
  double time;
  double value;
};

/// What a person calls a cause of badput.
inline std::string label_of(std::string cause) {
  if (cause.starts_with("section.")) return "section " + cause.substr(8);
  std::ranges::replace(cause, '_', ' ');
  return cause;
}

/// All that the outputs show of a run. Its times are on one clock.
class run_record {
 public:
  /// `owns_ranks` is asked about a run whose next step is overdue, and says whether that time
  /// counts.
  explicit run_record(const std::string& location, const std::function<bool()>& owns_ranks = {})
      : name{location} {
    const auto history = stint::read_events(open_existing(location));
    unreadable = history.unreadable;
    for (const auto& [time, entry] : stint::align_clocks(history.events)) {
      if (entry->name == "step" && !events.empty() && events.back().name == "step")
        events.pop_back();
      events.push_back(*entry);
      events.back().time = time;
      follow(events.back());
    }
    const double now = unix_now();
    const bool is_overdue = now - last_step_.time > 5 + 3 * newest_value("step_s").value_or(0);
    const bool counts = is_overdue && owns_ranks && owns_ranks();
    summary = stint::summarise(history.events, counts ? std::optional{now} : std::nullopt);
  }

  void require_generation() const {
    if (summary.generations > 0) return;
    throw stint::config_error{name + " has no generation in its event log; is it a run directory?"};
  }

  double begin() const { return summary.timeline.empty() ? 0 : summary.timeline.front().begin; }
  double end() const { return summary.timeline.empty() ? 0 : summary.timeline.back().end; }

  double share_of(double rank_seconds) const {
    return summary.allocated > 0 ? rank_seconds / summary.allocated : 0;
  }

  const stint::event* newest(std::string_view kind) const {
    for (auto i = events.size(); i > 0; --i) {
      if (events[i - 1].name == kind) return &events[i - 1];
    }
    return nullptr;
  }

  std::optional<double> newest_value(const std::string& of) const {
    const auto found = series.find(of);
    if (found == series.end() || found->second.empty()) return std::nullopt;
    return found->second.back().value;
  }

  /// The events that have a sentence, but for those that every generation has.
  std::vector<std::pair<const stint::event*, std::string>> incidents() const {
    std::vector<std::pair<const stint::event*, std::string>> found;
    for (const auto& each : events) {
      if (each.name == "step" || each.name == "restore" || each.name == "snapshots") continue;
      if (auto notice = stint::notice_of(each)) found.emplace_back(&each, *notice);
      if (each.name != "admission" || each.text("status") != "refused") continue;
      found.emplace_back(&each, each.text("host") + " is refused: " + each.text("evidence"));
    }
    return found;
  }

  std::string name;
  std::vector<std::string> unreadable;
  stint::run_summary summary;
  std::vector<stint::event> events;  ///< Of several steps in a row, only the last.
  std::set<std::int64_t> saved_steps;
  /// Of the steps that have survived: `loss`, `step_s`, `mfu`, `ranks`, and each number in an event
  /// of the user's as `EVENT.FIELD`.
  std::map<std::string, std::vector<sample>> series;

 private:
  void follow(const stint::event& entry) {
    if (restore_ && entry.generation < restore_->generation) return;
    if (entry.name == "restore") {
      restore_ = entry;
      last_step_ = {stint::count_in(entry, "step"), entry.time, 0};
    }
    if (entry.name == "restore" || stint::is_rollback(entry))
      abandon_after(stint::count_in(entry, "step"));
    if (entry.name == "checkpoint" && entry.text("status") == "durable")
      saved_steps.insert(stint::count_in(entry, "step"));
    if (entry.name == "step" && restore_) follow_step(entry);
    if (stint::is_reserved_event(entry.name)) return;
    const auto step =
        entry.fields.contains("step") ? stint::count_in(entry, "step") : last_step_.step;
    for (const auto& [field, value] : entry.fields) {
      if (field == "step" || !(entry.find<double>(field) || entry.find<std::int64_t>(field)))
        continue;
      series[entry.name + "." + field].push_back({step, entry.time, entry.number(field)});
    }
  }

  void abandon_after(std::int64_t step) {
    saved_steps.erase(saved_steps.upper_bound(step), saved_steps.end());
    for (auto& [of, samples] : series) {
      while (!samples.empty() && samples.back().step > step) samples.pop_back();
    }
  }

  void follow_step(const stint::event& entry) {
    const double took = entry.time - last_step_.time;
    last_step_ = {stint::count_in(entry, "step"), entry.time, 0};
    const auto add = [&](const char* of, double value) {
      series[of].push_back({last_step_.step, entry.time, value});
    };
    if (entry.fields.contains("loss")) add("loss", entry.number("loss"));
    add("step_s", took);
    add("ranks", restore_->number("ranks"));
    const double peak = took * restore_->number("ranks") * restore_->number("peak_flops");
    if (peak > 0 && entry.number("flops") > 0) add("mfu", entry.number("flops") / peak);
  }

  std::optional<stint::event> restore_;
  sample last_step_{};
};

}  // namespace report
