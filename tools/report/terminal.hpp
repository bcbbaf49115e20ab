#pragma once

#include <fmt/core.h>

#include <algorithm>
#include <string>

#include <stint/core/printable.hpp>

#include "advice.hpp"
#include "incidents.hpp"
#include "run_record.hpp"

namespace report {

inline void print_line(const char* label, const std::string& text) {
  fmt::print("{:<12} {}\n", label, stint::printable(text));
}

inline std::string percent(std::optional<double> share) {
  return share ? fmt::format("{:.1f}%", 100 * *share) : "not known";
}

inline std::string describe_step(const stint::run_summary::step_split& step) {
  return fmt::format("{:.1f} ms compute, {:.1f} ms communication, {:.1f} ms waiting",
                     1e3 * step.compute, 1e3 * step.communication, 1e3 * step.waiting);
}

inline std::string describe_exposed(const stint::run_summary& run) {
  std::string text;
  for (const auto& [group, seconds] : run.exposed)
    text += fmt::format("{}{:.1f} ms on {}", text.empty() ? "" : ", ", 1e3 * seconds, group);
  return text;
}

/// The shares of the allocation that slow steps have cost, by their cause. Empty if there are none.
inline std::string describe_slow_steps(const stint::run_summary& run) {
  std::string text;
  for (const auto& [cause, lost] : run.slow_steps) {
    if (lost <= 0) continue;
    const auto* article = cause == "rank" || cause == "link" ? "a" : "the";
    text += fmt::format("{}{} for {} {}", text.empty() ? "" : ", ", percent(lost / run.allocated),
                        article, cause == "job" ? "whole job" : cause);
  }
  return text;
}

inline void print_ledger(const run_record& record) {
  fmt::print("\n{:<24} {:>12} {:>7}\n", "time went to", "rank-seconds", "share");
  const auto row = [&](const std::string& cause, double rank_seconds) {
    fmt::print("{:<24} {:>12.2f} {:>7}\n", stint::printable(label_of(cause)), rank_seconds,
               percent(record.share_of(rank_seconds)));
  };
  row("training", record.summary.productive);
  for (const auto& [cause, rank_seconds] : record.summary.badput) row(cause, rank_seconds);
}

inline void print_summary(const run_record& record) {
  const auto& run = record.summary;
  print_line("steps", fmt::format("{} in {:.1f} s, {} repeated", run.steps, run.wall_seconds,
                                  run.repeated_steps));
  print_line("generations", std::to_string(run.generations));
  print_line("faults", std::to_string(run.faults));
  print_line("checkpoints", std::to_string(run.checkpoints));
  if (run.missed_saves > 0) {
    print_line("missed saves",
               fmt::format("{}, up to {} steps behind", run.missed_saves, run.worst_lag));
  }
  print_line("goodput", percent(run.goodput()));
  if (run.idle_spares > 0) {
    print_line("with spares", fmt::format("{}, which idled for {:.2f} rank-seconds",
                                          percent(run.goodput_with_spares()), run.idle_spares));
  }
  if (const auto slow = describe_slow_steps(run); !slow.empty()) print_line("slow steps", slow);
  print_line("MFU", percent(run.mfu));
  if (run.mean_step) print_line("mean step", describe_step(*run.mean_step));
  if (!run.exposed.empty()) print_line("exposed", describe_exposed(run));
  if (run.bubble) print_line("bubble", percent(run.bubble));
  for (const auto& [name, value] : record.values) {
    if (name != "loss" && name.find('.') == std::string::npos) continue;
    print_line("last value", fmt::format("{} {:.5g}", name, value));
  }
  print_ledger(record);
  if (!run.recoveries.empty()) {
    const auto slowest = std::ranges::max(run.recoveries, {}, &stint::recovery_time::total);
    fmt::print(
        "\nslowest recovery, into generation {}: detection {:.2f} s, regrouping {:.2f} s, restore "
        "{:.2f} s\n",
        slowest.generation, slowest.detection, slowest.regrouping, slowest.restore);
  }
  const auto advice = advice_on(record);
  if (!advice.empty()) fmt::print("\nwhat to change first\n");
  for (const auto& each : advice) fmt::print("  {}\n", stint::printable(each));
  print_incidents(record.incidents);
}

}  // namespace report
