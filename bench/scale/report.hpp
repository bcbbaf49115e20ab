#pragma once

#include <fmt/core.h>

#include <algorithm>
#include <cstdio>
#include <map>
#include <nlohmann/json.hpp>
#include <numeric>
#include <string>
#include <vector>

#include <stint/core/time.hpp>

#include "rank_threads.hpp"

// What a phase has cost, as JSON and as rows of a table.
namespace scale {

using json = nlohmann::json;

inline double in_seconds(nanoseconds time) { return stint::seconds{time}.count(); }

/// The median and the maximum are of the ranks other than the coordinator, which comes first.
inline json summary_of(std::vector<double> by_rank) {
  const auto total = std::accumulate(by_rank.begin(), by_rank.end(), 0.0);
  std::sort(by_rank.begin() + 1, by_rank.end());
  return {{"coordinator", by_rank.front()},
          {"median", by_rank[(by_rank.size() + 1) / 2]},
          {"max", by_rank.back()},
          {"total", total}};
}

/// The costs of the last phase to the first `size` ranks. The heap is what `new` has given them.
inline json costs_of(rank_threads& ranks, int size) {
  std::map<std::string, std::vector<double>> measures;
  for (int rank = 0; rank < size; ++rank) {
    auto& meter = ranks.meter(rank);
    const auto note = [&](const char* name, std::int64_t count) {
      measures[name].push_back(static_cast<double>(count));
    };
    measures["processor_s"].push_back(in_seconds(meter.processor_time()));
    note("heap_bytes", meter.heap());
    note("peak_heap_bytes", meter.peak_heap());
    note("rounds", meter.counts().rounds);
    note("control_bytes", meter.counts().control_bytes);
    note("rpc_requests", meter.counts().rpc_requests);
    note("rpc_bytes", meter.counts().rpc_bytes);
    note("store_requests", meter.counts().store_requests);
    note("store_bytes", meter.counts().store_bytes);
  }
  json costs{{"ranks", size},
             {"process_resident_bytes", 1024 * number_in("/proc/self/status", "VmRSS")},
             {"process_threads", number_in("/proc/self/status", "Threads")}};
  for (const auto& [name, by_rank] : measures) costs[name] = summary_of(by_rank);
  return costs;
}

inline json chain_to(const moment& end, nanoseconds start) {
  return {{"modelled_s", in_seconds(end.time - start)},
          {"tree_edges", end.tree_edges},
          {"rpc_round_trips", end.rpc_round_trips},
          {"store_requests", end.store_requests}};
}

inline void print_heading() {
  fmt::print(
      "A cell has the median rank, the greatest but the coordinator, and the coordinator.\n\n"
      "| Phase | Processor, ms | Heap, MiB | Its peak, MiB | Control tree, KiB | RPCs | RPCs, KiB "
      "| Store requests | Store, KiB | Longest chain, modelled | Whole process |\n"
      "|---|---|---|---|---|---|---|---|---|---|---|\n");
}

inline void print_row(const json& phase) {
  const auto cell = [&](const char* name, double unit, int digits) {
    const auto number = [&](const char* which) {
      return fmt::format("{:.{}f}", phase[name][which].get<double>() / unit, digits);
    };
    return number("median") + " / " + number("max") + " / " + number("coordinator");
  };
  constexpr double kib = 1024;
  constexpr double mib = kib * kib;
  const auto& chain = phase["chain"];
  auto name = phase["name"].get<std::string>();
  if (phase.contains("source")) name += ", from " + phase["source"].get<std::string>();
  auto longest =
      fmt::format("{:.3f} s: {} edges, {} RPCs, {} requests", chain["modelled_s"].get<double>(),
                  chain["tree_edges"].get<int>(), chain["rpc_round_trips"].get<int>(),
                  chain["store_requests"].get<int>());
  for (const auto& [field, words] : {std::pair{"modelled_completion_s", "last shard to complete"},
                                     std::pair{"modelled_recovery_s", "kill to restored"}}) {
    if (phase.contains(field))
      longest += fmt::format("; {} {:.3f} s", words, phase[field].get<double>());
  }
  fmt::print(
      "| {} | {} | {} | {} | {} | {} | {} | {} | {} | {} | {:.0f} MiB, {:.0f} threads, {:.1f} s "
      "|\n",
      name, cell("processor_s", 1e-3, 1), cell("heap_bytes", mib, 2),
      cell("peak_heap_bytes", mib, 2), cell("control_bytes", kib, 1), cell("rpc_requests", 1, 0),
      cell("rpc_bytes", kib, 1), cell("store_requests", 1, 0), cell("store_bytes", kib, 1), longest,
      phase["process_resident_bytes"].get<double>() / mib, phase["process_threads"].get<double>(),
      phase["wall_s"].get<double>());
  std::fflush(stdout);
}

}  // namespace scale
