#pragma once

#include <fmt/core.h>

#include <cstdint>
#include <string>
#include <vector>

#include <stint/checkpoint/detail/policy/history.hpp>
#include <stint/checkpoint/detail/policy/retention.hpp>

namespace stint::detail {

/// The complete checkpoints that no rollback has abandoned, oldest first.
inline std::vector<version> live_checkpoints(const any_store& run, const history& past) {
  auto all = begun_checkpoints(run);
  std::erase_if(all, [&](version at) { return past.abandons(at) || !is_complete(run, at); });
  return all;
}

/// Plans an operator's rollback, which abandons all that the generations up to `through` made after
/// `step`. With `may_undo`, it replaces the rollbacks that no checkpoint has followed. It writes
/// nothing, and throws `config_error` with the possible steps if `step` has no checkpoint.
inline rollback_point plan_rollback(const any_store& run, history past, std::int64_t through,
                                    std::int64_t step, flat_range skip, bool may_undo = true) {
  const auto saved = live_checkpoints(run, past);
  const auto newest = saved.empty() ? 0 : saved.back().generation;
  int replaced = 0;
  for (; may_undo && !past.points.empty() && past.last_generation() >= newest; ++replaced) {
    past.points.pop_back();
  }
  std::string steps;
  for (const auto at : lineage_of(live_checkpoints(run, past))) {
    steps += (steps.empty() ? "" : ", ") + std::to_string(at.step);
    if (at.step != step) continue;
    read_manifest(run, checkpoint_key(at));
    if (!looks_intact(run, at)) throw config_error{run.locate(checkpoint_key(at)) + " is damaged"};
    return {through, at, with_range(past.skipped_in(at.generation), skip), replaced};
  }
  throw config_error{fmt::format("step {} has no checkpoint in {}; {}", step,
                                 run.locate(checkpoints_folder),
                                 steps.empty() ? "no step has" : "these steps have: " + steps)};
}

}  // namespace stint::detail
