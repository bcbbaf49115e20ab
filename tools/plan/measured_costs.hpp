#pragma once

#include <algorithm>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "report/run_record.hpp"

namespace planning {

inline double median_of(std::vector<report::sample> steps) {
  std::ranges::sort(steps, {}, &report::sample::value);
  return steps.empty() ? 0 : steps[steps.size() / 2].value;
}

/// How much longer the steps took that it overlapped.
inline double added_by_save(const stint::event& durable, const std::vector<report::sample>& steps,
                            double usual) {
  double added = 0;
  auto step =
      std::ranges::upper_bound(steps, report::count_in(durable, "step"), {}, &report::sample::step);
  for (; step != steps.end() && step->time - step->value < durable.time; ++step)
    added += step->value - usual;
  return std::max(added, durable.number("blocked_s"));
}

/// How much longer than usual the step after it took, if one followed.
inline std::optional<double> added_by_warm_up(const stint::event& restore,
                                              const std::vector<report::sample>& steps,
                                              double usual) {
  const auto first = std::ranges::upper_bound(steps, restore.time, {}, &report::sample::time);
  if (first == steps.end() || first->time - first->value > restore.time + 1e-6) return std::nullopt;
  return first->value - usual;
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
  for (const auto& each : record.events) {
    if (each.name == "restore" && each.text("source") == "checkpoint")
      add("load", each.number("seconds"));
    if (each.name == "restore" && each.generation > 1) {
      if (const auto added = added_by_warm_up(each, steps, usual_step)) add("warm-up", *added);
    }
    if (each.name != "checkpoint" || each.text("status") != "durable") continue;
    add("write", each.number("seconds"));
    add("save", added_by_save(each, steps, usual_step));
  }
  std::map<std::string, double> means;
  for (const auto& [name, sum] : sums) means[name] = std::max(sum.first / sum.second, 0.0);
  return means;
}

}  // namespace planning
