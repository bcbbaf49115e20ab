#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <map>
#include <ranges>
#include <string>
#include <vector>

#include "report/run_record.hpp"

namespace planning {

/// The median value, or 0 of no samples. This is a radix select, which finds one byte in each pass
/// and so needs no copy of the samples.
double median_of(const auto& samples) {
  if (samples.empty()) return 0;
  constexpr std::uint64_t sign = std::uint64_t{1} << 63U;
  auto rank = static_cast<std::size_t>(samples.size()) / 2;
  std::uint64_t median = 0;
  for (int shift = 56; shift >= 0; shift -= 8) {
    std::array<std::size_t, 256> counts{};
    for (const auto each : samples) {
      const auto bits = std::bit_cast<std::uint64_t>(each.value);
      const auto leading =
          ((bits & sign) != 0 ? ~bits : bits | sign) >> shift;  // Sorts as it does.
      if (leading >> 8U == median) ++counts[leading & 0xFFU];
    }
    std::size_t byte = 0;
    while (rank >= counts[byte]) rank -= counts[byte++];
    median = median << 8U | byte;
  }
  return std::bit_cast<double>((median & sign) != 0 ? median & ~sign : ~median);
}

struct durable_save {
  std::int64_t step;
  double time;
  double blocked;
};

/// How much longer than `usual` the steps took that a save overlapped.
inline double added_by_save(const durable_save& save, const report::series& lengths, double usual) {
  double added = 0;
  const auto steps = lengths.all();
  for (auto next = std::ranges::upper_bound(steps, save.step, {}, &report::sample::step);
       next != steps.end(); ++next) {
    const auto step = *next;
    if (step.time - step.value >= save.time) break;
    added += step.value - usual;
  }
  return std::max(added, save.blocked);
}

/// For each of the restores, how much longer the next step took than its generation's others.
/// Another generation's steps would not do, since it may have had more ranks.
inline std::vector<double> warm_ups_after(const std::vector<double>& restore_times,
                                          const report::series& lengths) {
  std::vector<double> added;
  auto end = lengths.size();
  for (const double time : std::views::reverse(restore_times)) {
    const auto steps = lengths.between(0, end);
    const auto step = std::ranges::upper_bound(steps, time, {}, &report::sample::time);
    const auto first = static_cast<std::size_t>(step - steps.begin());
    if (end - first > 1)
      added.push_back((*step).value - median_of(lengths.between(first + 1, end)));
    end = first;
  }
  return added;
}

/// The means of what the run at that location has measured, by the names of `stint plan`'s flags.
inline std::map<std::string, double> costs_measured_in(const std::string& location) {
  std::map<std::string, std::pair<double, int>> sums;
  const auto add = [&](const char* name, double time) {
    sums[name].first += time;
    ++sums[name].second;
  };
  std::vector<double> restore_times;
  std::vector<durable_save> saves;
  const auto follow = [&](const stint::event& entry) {
    if (entry.name == "restore") {
      if (entry.generation != 1) restore_times.push_back(entry.time);
      if (entry.text("source") == "checkpoint") add("load", entry.number("seconds"));
    }
    if (entry.name != "checkpoint" || entry.text("status") != "durable") return;
    add("write", entry.number("seconds"));
    saves.push_back({stint::count_in(entry, "step"), entry.time, entry.number("blocked_s")});
  };
  report::run_record record{location, {.keeps_history = true, .on_event = follow}};
  record.require_generation();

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
  if (const double slow = run.badput.at("slow_steps"); run.productive > 0)
    add("slow-steps", slow / (run.productive + slow));
  const auto& lengths = record.series.try_emplace("step_s", nullptr).first->second;
  const double usual_step = median_of(lengths.all());
  for (const double added : warm_ups_after(restore_times, lengths)) add("warm-up", added);
  for (const auto& each : saves) add("save", added_by_save(each, lengths, usual_step));
  std::map<std::string, double> means;
  for (const auto& [name, sum] : sums) means[name] = std::max(sum.first / sum.second, 0.0);
  return means;
}

}  // namespace planning
