// `stint plan`: simulates a job's goodput under a history of faults.
#include <fmt/core.h>

#include <array>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "commands.hpp"
#include "json_output.hpp"
#include "plan/measured_costs.hpp"
#include "plan/replay.hpp"
#include "report/terminal.hpp"

namespace planning {
namespace {

using stint::config_error;
using assumptions = std::vector<std::string>;

struct cost_flag {
  const char* name;
  double costs::* field;
  const char* meaning;
  bool is_share = false;  ///< Or else it is in seconds.
};

constexpr std::array<cost_flag, 10> cost_flags{{
    {"detection", &costs::detection, "to notice a fault, with the broken step"},
    {"regrouping", &costs::regrouping, "to form the next generation"},
    {"restore", &costs::restore, "to connect, and restore from memory"},
    {"warm-up", &costs::warm_up, "added to the first step of a generation"},
    {"repeated", &costs::repeated, "of steps repeated since a snapshot"},
    {"rejoin", &costs::rejoin, "to take a repaired host back"},
    {"save", &costs::save, "added to the run by a checkpoint"},
    {"write", &costs::write, "until a checkpoint is durable"},
    {"load", &costs::load, "to connect, and restore from a checkpoint"},
    {"slow-steps", &costs::slow_steps, "of the steps' time is beyond their best pace", true},
}};

struct arguments {
  int gpus = 0;
  int gpus_per_host = 8;
  job_shape shape;
  std::string trace;
  std::optional<int> trace_hosts;
  std::optional<double> trace_days;
  double days = 365;
  std::optional<double> mtbf_days;
  double repair_hours = 24;
  std::string run;
  std::map<std::string, std::optional<double>> costs;
  bool as_json = false;
};

fault_history history_of(const arguments& given, int hosts, assumptions& said) {
  if (given.mtbf_days) {
    said.push_back(fmt::format("a host fails every {:g} days at random, and is back in {:g} hours",
                               *given.mtbf_days, given.repair_hours));
    return at_rate(hosts, *given.mtbf_days * day, given.repair_hours * 3600, given.days * day);
  }
  if (given.trace.empty()) throw config_error{"give --faults or --mtbf-days"};
  const fault_trace trace{given.trace};
  const int population = given.trace_hosts.value_or(trace.nodes());
  if (population < trace.nodes()) {
    throw config_error{
        fmt::format("--trace-hosts is {}, but the trace names {}", population, trace.nodes())};
  }
  const double horizon = given.trace_days ? *given.trace_days * day : trace.span();
  if (horizon <= 0 || horizon < trace.span()) {
    throw config_error{
        fmt::format("the trace's last event is at {:g} days, so give --trace-days beyond that",
                    trace.span() / day)};
  }
  said.push_back(fmt::format("the trace runs from day 0 to day {:.4g}", horizon / day));
  said.push_back(fmt::format(
      "the trace is of {} hosts{}, and is repeated with shifts in time to fill the job", population,
      given.trace_hosts ? ""
                        : " (those that it names; --trace-hosts counts the healthy ones too)"));
  return trace.tiled(hosts, population, horizon);
}

costs costs_of(const arguments& given, assumptions& said) {
  std::map<std::string, double> measured;
  if (!given.run.empty()) measured = costs_measured_in(given.run);
  costs price;
  for (const auto& [name, field, meaning, is_share] : cost_flags) {
    const auto flag = given.costs.at(name);
    const auto* source = measured.contains(name) ? "measured, and not scaled" : "a guess";
    if (measured.contains(name)) price.*field = measured[name];
    price.*field = flag.value_or(price.*field);
    said.push_back(fmt::format("{:.3g}{} {} (--{}: {})", price.*field, is_share ? "" : " s",
                               meaning, name, flag ? "given" : source));
  }
  return price;
}

void plan(const arguments& given) {
  auto shape = given.shape;
  shape.hosts = (given.gpus - 1) / given.gpus_per_host + 1;
  if (shape.hosts % shape.hosts_per_replica != 0) {
    throw config_error{fmt::format("{} hosts are no multiple of --hosts-per-replica {}",
                                   shape.hosts, shape.hosts_per_replica)};
  }
  assumptions said{fmt::format("{} hosts of {} GPUs, which shrink by replicas of {}", shape.hosts,
                               given.gpus_per_host, shape.hosts_per_replica)};
  const auto history = history_of(given, shape.hosts, said);
  said.emplace_back(
      shape.has_snapshots
          ? "a fault during another's recovery needs a checkpoint; any other is mended from memory"
          : "every fault needs a checkpoint");
  if (!shape.spares) said.emplace_back("the spares keep the job whole for 99% of the time");
  said.emplace_back("a spare fits any gap, and start-up is not counted");
  const auto result = replay{history, shape, costs_of(given, said)}.run();
  const double with_spares = result.goodput * shape.hosts / (shape.hosts + result.spares);
  if (given.as_json) {
    return print_json({{"simulated", true},
                       {"goodput", result.goodput},
                       {"goodput_with_spares", with_spares},
                       {"checkpoint_interval_s", result.interval},
                       {"spares", result.spares},
                       {"days", history.horizon / day},
                       {"faults", result.faults},
                       {"fallbacks", result.fallbacks},
                       {"badput", result.badput},
                       {"assumptions", said}});
  }
  using report::percent;
  using report::print_line;
  fmt::print("Simulated, not measured: {} GPUs over {:.4g} days\n\n", given.gpus,
             history.horizon / day);
  print_line("goodput",
             percent(result.goodput) + ", or " + percent(with_spares) + " with the spares counted");
  print_line("checkpoint", fmt::format("every {:.0f} s", std::ceil(result.interval)));
  print_line("spares", fmt::format("{} hosts", result.spares));
  print_line("faults",
             fmt::format("{}, of which {} need a checkpoint", result.faults, result.fallbacks));
  fmt::print("\ntime went to\n");
  std::multimap<double, std::string, std::greater<>> losses;
  for (const auto& [cause, share] : result.badput) losses.emplace(share, cause);
  for (const auto& [share, cause] : losses)
    fmt::print("  {:<18} {:>6.2f}%\n", report::label_of(cause), 100 * share);
  fmt::print("\nassumptions\n");
  for (const auto& each : said) fmt::print("  {}\n", each);
}

/// CLI11's own range lets NaN through.
CLI::Validator within(double least, double most) {
  return {[=](const std::string& text) {
            const double value = std::strtod(text.c_str(), nullptr);
            return value >= least && value <= most
                       ? ""
                       : fmt::format("{} is not within {:g} to {:g}", text, least, most);
          },
          ""};
}

}  // namespace
}  // namespace planning

void add_plan_command(CLI::App& app) {
  using planning::within;
  auto* command =
      app.add_subcommand("plan", "Simulate goodput, the checkpoint interval and spares");
  const auto given = std::make_shared<planning::arguments>();
  const auto add = [&](const std::string& flag, auto& value, const std::string& help,
                       double least) {
    return command->add_option(flag, value, help)->check(within(least, 1 << 20));
  };
  add("--gpus", given->gpus, "The job's, without spares", 1)->required();
  add("--gpus-per-host", given->gpus_per_host, "A fault takes them all [8]", 1);
  add("--hosts-per-replica", given->shape.hosts_per_replica, "The job shrinks by that many [1]", 1);
  auto* trace =
      command->add_option("--faults", given->trace, "A trace to replay")->type_name("FILE");
  add("--trace-hosts", given->trace_hosts, "How many hosts it was taken of [those that it names]",
      1)
      ->needs(trace);
  add("--trace-days", given->trace_days, "And for how long [until its last event]", 1e-6)
      ->needs(trace);
  auto* rate = add("--mtbf-days", given->mtbf_days, "Or one host's mean time between faults", 1e-6)
                   ->excludes(trace);
  add("--repair-hours", given->repair_hours, "And its time to come back [24]", 0)->needs(rate);
  add("--days", given->days, "And the time to simulate [365]", 1e-6)->needs(rate);
  add("--spares", given->shape.spares, "Spare hosts [enough for 99% of the time]", 0);
  add("--interval", given->shape.interval, "Seconds between checkpoints [the best]", 1e-3);
  command->add_flag_callback(
      "--no-snapshots", [given] { given->shape.has_snapshots = false; },
      "Every fault needs a checkpoint");
  command->add_option("--from-run", given->run, "Take the costs that this run has measured")
      ->type_name("DIR");
  for (const auto& [name, field, meaning, is_share] : planning::cost_flags) {
    const auto help = fmt::format("{} {} [{:g}]", is_share ? "What share" : "Seconds", meaning,
                                  planning::costs{}.*field);
    auto* flag = add(std::string{"--"} + name, given->costs[name], help, 0);
    if (is_share) flag->check(within(0, 1));
  }
  command->add_flag("--json", given->as_json, "Print one JSON value");
  command->callback([given] { planning::plan(*given); });
}
