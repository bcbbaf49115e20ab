#pragma once

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include <stint/metrics/detail/bookkeeper.hpp>
#include <stint/metrics/detail/one_clock.hpp>
#include <stint/metrics/event_log.hpp>
#include <stint/metrics/ledger.hpp>

#include "stores.hpp"

namespace report {

using stint::detail::count_in;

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
  explicit run_record(const std::string& location) : name{location} {
    const auto history = stint::read_events(open_existing(location));
    unreadable = history.unreadable;
    summary = stint::summarise(history.events);
    for (const auto& [time, news] : stint::detail::on_one_clock(history.events)) {
      events.push_back(*news);
      events.back().time = time;
      follow(events.back());
    }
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

  const stint::event* newest(std::string_view kind, std::string_view status = "") const {
    const auto found = std::find_if(events.rbegin(), events.rend(), [&](const auto& each) {
      return each.name == kind && (status.empty() || each.text("status") == status);
    });
    return found != events.rend() ? &*found : nullptr;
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
  std::vector<stint::event> events;
  /// Of the steps that have survived: `loss`, `step_s`, `mfu`, `ranks`, and each number in an event
  /// of the user's as `EVENT.FIELD`.
  std::map<std::string, std::vector<sample>> series;

 private:
  static bool is_users(const stint::event& news) {
    static constexpr std::array<std::string_view, 24> own{
        "generation", "restore",    "step",       "checkpoint", "lag",          "fault",
        "snapshots",  "fatal",      "damage",     "waiting",    "warning",      "rejected",
        "command",    "dump",       "upgrade",    "finish",     "communicator", "admission",
        "finding",    "quarantine", "preemption", "departure",  "action",       "interval"};
    return std::ranges::count(own, news.name) == 0;
  }

  void follow(const stint::event& news) {
    if (restore_ && news.generation < restore_->generation) return;
    if (news.name == "restore") {
      restore_ = news;
      last_step_ = {count_in(news, "step"), news.time, 0};
      for (auto& [of, samples] : series) {
        while (!samples.empty() && samples.back().step > last_step_.step) samples.pop_back();
      }
    }
    if (news.name == "step" && restore_) follow_step(news);
    if (!is_users(news)) return;
    const auto step = news.fields.contains("step") ? count_in(news, "step") : last_step_.step;
    for (const auto& [field, value] : news.fields) {
      if (field == "step" || !(news.find<double>(field) || news.find<std::int64_t>(field)))
        continue;
      series[news.name + "." + field].push_back({step, news.time, news.number(field)});
    }
  }

  void follow_step(const stint::event& news) {
    const double took = news.time - last_step_.time;
    last_step_ = {count_in(news, "step"), news.time, 0};
    const auto add = [&](const char* of, double value) {
      series[of].push_back({last_step_.step, news.time, value});
    };
    if (news.fields.contains("loss")) add("loss", news.number("loss"));
    add("step_s", took);
    add("ranks", restore_->number("ranks"));
    const double peak = took * restore_->number("ranks") * restore_->number("peak_flops");
    if (peak > 0 && news.number("flops") > 0) add("mfu", news.number("flops") / peak);
  }

  std::optional<stint::event> restore_;
  sample last_step_{};
};

}  // namespace report
