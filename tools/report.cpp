#include <fmt/core.h>

#include <algorithm>
#include <memory>
#include <string>

#include <stint/core/detail/json.hpp>
#include <stint/metrics/event_log.hpp>
#include <stint/metrics/ledger.hpp>

#include "commands.hpp"
#include "stores.hpp"

namespace {

void print_json(const stint::run_summary& run) {
  auto recoveries = stint::detail::json::array();
  for (const auto& each : run.recoveries) {
    recoveries.push_back({{"generation", each.generation},
                          {"detection_s", each.detection},
                          {"regrouping_s", each.regrouping},
                          {"restore_s", each.restore}});
  }
  fmt::print("{}\n", stint::detail::to_line({{"goodput", run.goodput()},
                                             {"mfu", stint::detail::json_writer::write(run.mfu)},
                                             {"badput", run.badput},
                                             {"allocated", run.allocated},
                                             {"productive", run.productive},
                                             {"wall_s", run.wall_seconds},
                                             {"steps", run.steps},
                                             {"repeated_steps", run.repeated_steps},
                                             {"generations", run.generations},
                                             {"faults", run.faults},
                                             {"recoveries", recoveries},
                                             {"checkpoints", run.checkpoints},
                                             {"missed_saves", run.missed_saves},
                                             {"worst_lag_steps", run.worst_lag}}));
}

void print_table(const stint::run_summary& run) {
  fmt::print("steps        {} in {:.1f} s, {} repeated\n", run.steps, run.wall_seconds,
             run.repeated_steps);
  fmt::print("generations  {}\nfaults       {}\ncheckpoints  {}\n", run.generations, run.faults,
             run.checkpoints);
  if (run.missed_saves > 0) {
    fmt::print("missed saves {}, up to {} steps behind\n", run.missed_saves, run.worst_lag);
  }
  fmt::print("goodput      {:.1f}%\n", 100 * run.goodput());
  fmt::print("MFU          {}\n", run.mfu ? fmt::format("{:.1f}%", 100 * *run.mfu) : "not known");
  fmt::print("\n{:<18} {:>12} {:>7}\n", "time went to", "rank-seconds", "share");
  const auto row = [&](std::string cause, double rank_seconds) {
    std::ranges::replace(cause, '_', ' ');
    fmt::print("{:<18} {:>12.2f} {:>6.1f}%\n", cause, rank_seconds,
               run.allocated > 0 ? 100 * rank_seconds / run.allocated : 0);
  };
  row("training", run.productive);
  for (const auto& [cause, rank_seconds] : run.badput) row(cause, rank_seconds);
  if (run.recoveries.empty()) return;
  const auto slowest = std::ranges::max(run.recoveries, {}, &stint::recovery_time::total);
  fmt::print(
      "\nslowest recovery, into generation {}: detection {:.2f} s, regrouping {:.2f} s, restore "
      "{:.2f} s\n",
      slowest.generation, slowest.detection, slowest.regrouping, slowest.restore);
}

void report(const std::string& directory, bool as_json) {
  const auto history = stint::read_events(open_existing(directory));
  if (!history.unreadable.empty()) {
    fmt::print(stderr, "warning: skipped {} lines that are not events, the first at {}\n",
               history.unreadable.size(), history.unreadable.front());
  }
  const auto run = stint::summarise(history.events);
  if (run.generations == 0) {
    throw stint::config_error{directory +
                              " has no generation in its event log; is it a run directory?"};
  }
  as_json ? print_json(run) : print_table(run);
}

}  // namespace

void add_report_command(CLI::App& app) {
  auto* command = app.add_subcommand("report", "Show a run's goodput, MFU and lost time");
  const auto directory = std::make_shared<std::string>();
  command->add_option("DIR", *directory, "The run directory, or its URL")->required();
  const auto* as_json = command->add_flag("--json")->description("Print one JSON value");
  command->callback([=] { report(*directory, as_json->count() > 0); });
}
