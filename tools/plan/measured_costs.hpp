#pragma once

#include <algorithm>
#include <map>
#include <ranges>
#include <string>
#include <vector>

#include "report/run_record.hpp"

namespace planning {

inline double median_of(std::vector<report::sample> steps) {
  std::ranges::sort(steps, {}, &report::sample::value);
  return steps.empty() ? 0 : steps[steps.size() / 2].value;
}

/// How much longer than `usual` the steps took that a save overlapped.
inline double added_by_save(const stint::event& durable, const std::vector<report::sample>& steps,
                            double usual) {
  double added = 0;
  auto step =
      std::ranges::upper_bound(steps, stint::count_in(durable, "step"), {}, &report::sample::step);
  for (; step != steps.end() && step->time - step->value < durable.time; ++step)
    added += step->value - usual;
  return std::max(added, durable.number("blocked_s"));
}

/// For each later generation, how much longer its first step took than its others. Another
/// generation's steps would not do, since it may have had more ranks.
inline std::vector<double> warm_ups_in(const std::vector<stint::event>& events,
                                       const std::vector<report::sample>& steps) {
  std::vector<double> added;
  auto end = steps.end();
  for (const auto& each : std::views::reverse(events)) {
    if (each.name != "restore" || each.generation == 1) continue;
    const auto first =
        std::ranges::upper_bound(steps.begin(), end, each.time, {}, &report::sample::time);
    if (end - first > 1) added.push_back(first->value - median_of({first + 1, end}));
    end = first;
  }
  return added;
}

/// The means of what a run has measured, by the names of `stint plan`'s flags.
inline std::map<std::string, double> costs_measured_in(const report::run_record& record) {
  record.require_generation();
  std::map<std::string, std::pair<double, int>> sums;
  const auto add = [&](const char* name, double time) {
    sums[name].first += time;
    ++sums[name].second;
  };
  const auto& run = record.summary;
  const double wanted = run.wall_seconds > 0 ? run.allocated / run.wall_seconds : 1;
  for (const auto& each : run.recoveries) {
    if (!each.follows_fault) {
      add("rejoin", each.total());
      continue;
    }
    add("detection", each.detection);
    add("regrouping", each.regrouping);
    add("restore", each.restore);
    add("repeated", run.badput.at("repeated_work") / wanted / double(run.faults));
  }
  const auto known = record.series.find("step_s");
  const auto steps = known != record.series.end() ? known->second : std::vector<report::sample>{};
  const double usual_step = median_of(steps);
  for (const double added : warm_ups_in(record.events, steps)) add("warm-up", added);
  for (const auto& each : record.events) {
    if (each.name == "restore" && each.text("source") == "checkpoint")
      add("load", each.number("seconds"));
    if (each.name != "checkpoint" || each.text("status") != "durable") continue;
    add("write", each.number("seconds"));
    add("save", added_by_save(each, steps, usual_step));
  }
  std::map<std::string, double> means;
  for (const auto& [name, sum] : sums) means[name] = std::max(sum.first / sum.second, 0.0);
  return means;
}

}  // namespace planning
