#pragma once

#include <map>
#include <string>

#include "report/run_record.hpp"

namespace planning {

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
  for (const auto& each : record.events) {
    if (each.name == "restore" && each.text("source") == "checkpoint")
      add("load", each.number("seconds"));
    if (each.name != "checkpoint" || each.text("status") != "durable") continue;
    add("write", each.number("seconds"));
    add("save", run.badput.at("checkpoint_stall") / wanted / double(run.checkpoints));
  }
  std::map<std::string, double> means;
  for (const auto& [name, sum] : sums) means[name] = sum.first / sum.second;
  return means;
}

}  // namespace planning
