#pragma once

#include <fmt/core.h>

#include <functional>
#include <map>
#include <string>
#include <vector>

#include "run_record.hpp"

namespace report {

inline std::string remedy_for(const std::string& cause) {
  static const std::map<std::string, std::string> remedies{
      {"startup", "Shorten what comes before the first restore, or run for longer."},
      {"data_wait", "Read further ahead, or keep the data behind a node-local cache."},
      {"checkpoint_stall", "Save less often; --tune-checkpoints finds the interval."},
      {"detection", "For freezes and hangs, lower --heartbeat-timeout or STINT_MIN_HANG_TIMEOUT."},
      {"regrouping", "Put the generation records in a faster store, with --rendezvous."},
      {"restore", "Keep snapshots on, so that state comes from memory and not from storage."},
      {"repeated_work",
       "Unless it was rolled back, lower STINT_MAX_LOST_STEPS or save more often."},
      {"missing_ranks", "Add --spares."},
      {"between_restarts", "Replace processes in place with stint run, or requeue sooner."},
      {"other", "Shorten what comes after the last step."},
      {"slow_steps",
       "The incidents say whether a rank, a link, the data or the whole job was slow."},
      {"waiting", "Even out the ranks' work, and look for a straggler among the findings."},
      {"communication", "Overlap the reduction with backward, and see what stint place predicts."}};
  const auto found = remedies.find(cause);
  return found != remedies.end() ? found->second : "Do it less often, or in another job.";
}

/// Up to three things to change, from the one that would gain the most.
inline std::vector<std::string> advice_on(const run_record& run) {
  std::multimap<double, std::string, std::greater<>> losses;
  for (const auto& [cause, lost] : run.summary.badput) losses.emplace(run.share_of(lost), cause);
  if (const auto& step = run.summary.mean_step) {
    const double whole = std::max(step->compute + step->communication + step->waiting, 1e-9);
    // A mean step includes the slow steps, which are a loss of their own.
    const auto& slow = run.summary.slow_steps;
    const double in_steps = run.summary.productive + run.summary.badput.at("slow_steps");
    losses.emplace(run.share_of(in_steps * step->communication / whole - slow.at("link")),
                   "communication");
    losses.emplace(
        run.share_of(in_steps * step->waiting / whole - slow.at("rank") - slow.at("data")),
        "waiting");
  }
  std::vector<std::string> advice;
  for (const auto& [share, cause] : losses) {
    if (share < 0.005 || advice.size() == 3) break;
    advice.push_back(
        fmt::format("{:.1f}% went to {}. {}", 100 * share, label_of(cause), remedy_for(cause)));
  }
  return advice;
}

}  // namespace report
