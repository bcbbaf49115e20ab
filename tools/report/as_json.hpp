#pragma once

#include "advice.hpp"
#include "incidents.hpp"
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
  auto slowdowns = json::array();
  for (const auto& each : run.slowdowns) {
    slowdowns.push_back({{"cause", each.cause},
                         {"rank", each.rank ? json(*each.rank) : json()},
                         {"host", each.host.empty() ? json() : json(each.host)},
                         {"generation", each.generation},
                         {"first_step", each.first_step},
                         {"last_step", each.last_step},
                         {"step_s", (each.ideal_seconds + each.lost_seconds) / each.steps},
                         {"best_step_s", each.ideal_seconds / each.steps},
                         {"lost", each.lost}});
  }
  json mean_step;
  if (const auto& step = run.mean_step) {
    mean_step = {{"compute_s", step->compute},
                 {"communication_s", step->communication},
                 {"waiting_s", step->waiting}};
  }
  return {{"goodput", run.goodput()},
          {"goodput_with_spares", run.goodput_with_spares()},
          {"mfu", number_or_null(run.mfu)},
          {"badput", run.badput},
          {"slow_steps", run.slow_steps},
          {"slowdowns", slowdowns},
          {"incidents", incidents_as_json(record.incidents)},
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
          {"exposed_s", run.exposed},
          {"bubble", number_or_null(run.bubble)},
          {"values", record.values},
          {"advice", advice_on(record)}};
}

}  // namespace report
