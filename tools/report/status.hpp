#pragma once

#include <fmt/format.h>

#include <chrono>
#include <optional>
#include <set>
#include <string>

#include <stint/job/control.hpp>
#include <stint/metrics/event_queries.hpp>
#include <stint/metrics/run_progress.hpp>

#include "incidents.hpp"
#include "json_output.hpp"
#include "terminal.hpp"

namespace report {

inline std::optional<double> newest_value(const stint::run_progress& run, const std::string& of) {
  const auto found = run.values.find(of);
  return found != run.values.end() ? std::optional{found->second} : std::nullopt;
}

/// Updates a status, which tells of a generation as it began, with the events since then.
inline stint::job_control::run_status brought_up_to_date(stint::job_control::run_status now,
                                                         const stint::run_progress& run) {
  if (const auto& step = run.last_step; step && step->generation == now.generation)
    now.spares = static_cast<int>(stint::count_in(*step, "spares"));
  const auto& fault = run.last_fault;
  if (!fault || fault->generation != now.generation || now.state != "running") return now;
  now.state = "regrouping";
  if (const auto* culprits = fault->find<std::vector<stint::member>>("culprits")) {
    std::erase_if(now.members, [&](const auto& each) {
      return std::ranges::count(*culprits, each.rank, &stint::member::rank) > 0;
    });
  }
  return now;
}

inline json status_as_json(const stint::job_control::run_status& now,
                           const stint::run_progress& run) {
  auto members = json::array();
  for (const auto& [rank, host, pid] : now.members) {
    members.push_back({{"rank", rank}, {"host", host}, {"pid", pid}});
  }
  return {{"state", now.state},
          {"generation", now.generation},
          {"members", members},
          {"spares", now.spares},
          {"quarantined", now.quarantined},
          {"step", run.summary.steps},
          {"step_s", number_or_null(newest_value(run, "step_s"))},
          {"loss", number_or_null(newest_value(run, "loss"))},
          {"checkpoint_step", run.checkpoint_step ? json(*run.checkpoint_step) : json()},
          {"goodput", run.summary.goodput()},
          {"mfu", number_or_null(run.summary.mfu)},
          {"faults", run.summary.faults},
          {"slow_steps", run.summary.slow_steps},
          {"incidents", incidents_as_json(run.incidents)}};
}

inline void print_status(const stint::job_control::run_status& now,
                         const stint::run_progress& run) {
  print_line("state", now.state);
  std::set<std::string> hosts;
  for (const auto& each : now.members) hosts.insert(each.host);
  print_line("ranks", fmt::format("{} of {} on {} hosts, with {} spares, in generation {}",
                                  now.members.size(), run.wanted_ranks, hosts.size(), now.spares,
                                  now.generation));
  if (const auto& step = run.last_step) {
    const stint::seconds unix_time = std::chrono::system_clock::now().time_since_epoch();
    print_line("step", fmt::format("{}, which took {:.3g} s and was {:.0f} s ago",
                                   run.summary.steps, newest_value(run, "step_s").value_or(0),
                                   std::max(0.0, unix_time.count() - step->time)));
  }
  if (const auto loss = newest_value(run, "loss")) print_line("loss", fmt::format("{:.5g}", *loss));
  print_line("checkpoint",
             run.checkpoint_step ? fmt::format("step {}", *run.checkpoint_step) : "none");
  print_line("goodput", percent(run.summary.goodput()));
  if (const auto slow = describe_slow_steps(run.summary); !slow.empty())
    print_line("slow steps", slow);
  print_line("MFU", percent(run.summary.mfu));
  if (!now.quarantined.empty())
    print_line("quarantine", fmt::format("{}", fmt::join(now.quarantined, " ")));
  print_incidents(run.incidents);
}

}  // namespace report
