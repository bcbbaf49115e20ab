#pragma once

#include <fmt/format.h>

#include <set>
#include <string>

#include <stint/job/control.hpp>

#include "as_json.hpp"
#include "json_output.hpp"
#include "terminal.hpp"

namespace report {

/// Updates a status, which tells of a generation as it began, with the events since then.
inline stint::job_control::run_status brought_up_to_date(stint::job_control::run_status now,
                                                         const run_record& run) {
  const auto of_this = [&](const char* kind) {
    const auto* entry = run.newest(kind);
    return entry != nullptr && entry->generation == now.generation ? entry : nullptr;
  };
  if (const auto* step = of_this("step"))
    now.spares = static_cast<int>(stint::count_in(*step, "spares"));
  const auto* fault = of_this("fault");
  if (fault == nullptr || now.state != "running") return now;
  now.state = "regrouping";
  if (const auto* culprits = fault->find<std::vector<stint::member>>("culprits")) {
    std::erase_if(now.members, [&](const auto& each) {
      return std::ranges::count(*culprits, each.rank, &stint::member::rank) > 0;
    });
  }
  return now;
}

inline json status_as_json(const stint::job_control::run_status& now, const run_record& run) {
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
          {"step_s", number_or_null(run.newest_value("step_s"))},
          {"loss", number_or_null(run.newest_value("loss"))},
          {"checkpoint_step", run.saved_steps.empty() ? json() : json(*run.saved_steps.rbegin())},
          {"goodput", run.summary.goodput()},
          {"mfu", number_or_null(run.summary.mfu)},
          {"faults", run.summary.faults}};
}

inline void print_status(const stint::job_control::run_status& now, const run_record& run) {
  print_line("state", now.state);
  std::set<std::string> hosts;
  for (const auto& each : now.members) hosts.insert(each.host);
  const auto* opening = run.newest("generation");
  print_line("ranks",
             fmt::format("{} of {} on {} hosts, with {} spares, in generation {}",
                         now.members.size(), opening ? stint::count_in(*opening, "wanted") : 0,
                         hosts.size(), now.spares, now.generation));
  if (const auto* step = run.newest("step")) {
    print_line("step", fmt::format("{}, which took {:.3g} s and was {:.0f} s ago",
                                   run.summary.steps, run.newest_value("step_s").value_or(0),
                                   std::max(0.0, unix_now() - step->time)));
  }
  if (const auto loss = run.newest_value("loss")) print_line("loss", fmt::format("{:.5g}", *loss));
  print_line("checkpoint",
             run.saved_steps.empty() ? "none" : fmt::format("step {}", *run.saved_steps.rbegin()));
  print_line("goodput", percent(run.summary.goodput()));
  print_line("MFU", percent(run.summary.mfu));
  if (!now.quarantined.empty())
    print_line("quarantine", fmt::format("{}", fmt::join(now.quarantined, " ")));
  const auto incidents = run.incidents();
  for (const auto& [entry, sentence] :
       std::span{incidents}.last(std::min<std::size_t>(5, incidents.size()))) {
    print_line("lately", sentence.substr(0, sentence.find("\n\n")));
  }
}

}  // namespace report
