#pragma once

#include <cmath>

#include "advice.hpp"
#include "json_output.hpp"
#include "run_record.hpp"

namespace report {

inline json summary_as_json(const run_record& record) {
  const auto& run = record.summary;
  auto recoveries = json::array();
  for (const auto& each : run.recoveries) {
    recoveries.push_back({{"generation", each.generation},
                          {"detection_s", each.detection},
                          {"regrouping_s", each.regrouping},
                          {"restore_s", each.restore}});
  }
  json mean_step;
  if (const auto& step = run.mean_step) {
    mean_step = {{"compute_s", step->compute},
                 {"communication_s", step->communication},
                 {"waiting_s", step->waiting}};
  }
  auto values = json::object();
  for (const auto& [name, samples] : record.series) {
    if (!samples.empty()) values[name] = samples.back().value;
  }
  return {{"goodput", run.goodput()},
          {"goodput_with_spares", run.goodput_with_spares()},
          {"mfu", number_or_null(run.mfu)},
          {"badput", run.badput},
          {"allocated", run.allocated},
          {"productive", run.productive},
          {"idle_spares", run.idle_spares},
          {"wall_s", run.wall_seconds},
          {"steps", run.steps},
          {"repeated_steps", run.repeated_steps},
          {"generations", run.generations},
          {"faults", run.faults},
          {"recoveries", recoveries},
          {"checkpoints", run.checkpoints},
          {"missed_saves", run.missed_saves},
          {"worst_lag_steps", run.worst_lag},
          {"mean_step", mean_step},
          {"values", values},
          {"advice", advice_on(record)}};
}

inline json series_as_json(const run_record& run) {
  auto all = json::object();
  for (const auto& [name, samples] : run.series) {
    auto& rows = all[name] = json::array();
    for (const auto& [step, time, value] : samples) rows.push_back({step, time, value});
  }
  return all;
}

/// The run in Chrome's trace format, which Perfetto opens.
inline json as_trace(const run_record& run) {
  auto entries = json::array();
  const auto ticks = [&](double time) -> std::int64_t {
    return std::llround(std::clamp(time - run.begin(), 0.0, 1e12) * 1e6);
  };
  const auto add = [&](const char* phase, int track, const std::string& name,
                       double time) -> json& {
    entries.push_back(
        {{"ph", phase}, {"pid", 1}, {"tid", track}, {"name", name}, {"ts", ticks(time)}});
    return entries.back();
  };
  // From rounded ends, since Perfetto drops slices that overlap.
  const auto add_slice = [&](int track, const std::string& name, double begin, double end) {
    add("X", track, name, begin)["dur"] = ticks(end) - ticks(begin);
  };
  add("M", 0, "process_name", 0)["args"]["name"] = run.name;
  for (int track = 0; const auto* name : {"ledger", "steps", "incidents"}) {
    add("M", ++track, "thread_name", 0)["args"]["name"] = name;
  }
  for (const auto& each : run.summary.timeline)
    add_slice(1, label_of(each.cause), each.begin, each.end);
  for (const auto& [entry, sentence] : run.incidents()) {
    add("i", 3, entry->name, entry->time)["args"]["what"] = sentence;
  }
  for (const auto& [name, samples] : run.series) {
    for (const auto& [step, time, value] : samples) {
      add("C", 0, name, time)["args"]["value"] = value;
      if (name == "step_s") add_slice(2, fmt::format("step {}", step), time - value, time);
    }
  }
  return {{"traceEvents", entries}};
}

}  // namespace report
