// Compares placement with exhaustive searches on small random clusters, and times it on large ones.
// Prints a table, or one JSON object with --json. The exit status is 1 if a target is missed.
#include <fmt/core.h>

#include <algorithm>
#include <ctime>
#include <numeric>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include <stint/launch/guarded_main.hpp>
#include <stint/topology/placement.hpp>

#include "clusters.hpp"
#include "exhaustive.hpp"

namespace {

using namespace stint::topology;
using clusters::dice;

constexpr int trials = 1000;
constexpr int any = stint::axis::elastic;

struct row {
  std::string name;
  double value;
  double target;
  bool is_time = false;

  bool is_missed() const { return is_time ? value >= target : value < target; }
};

struct family {
  std::string name;
  std::vector<request> meshes;
  std::vector<std::vector<int>> host_sizes;
  /// Which of the drawn cases belong to it.
  bool (*admits)(const std::vector<slot>&, const request&) = [](auto& /*slots*/, auto& /*wanted*/) {
    return true;
  };
  bool splits_domains = false;
};

bool fits_on_hosts(const std::vector<slot>& slots, const request& wanted) {
  auto apart = slots;
  for (auto& each : apart) each.where = {};
  return capacity(apart, wanted.confined) >= wanted.ranks;
}

bool needs_parts_of_hosts(const std::vector<slot>& slots, const request& wanted) {
  return !fits_on_hosts(slots, wanted);
}

bool keeps_size(const std::vector<slot>& /*slots*/, const request& wanted) {
  return wanted.ranks >= wanted.previous_size;
}

bool shrinks(const std::vector<slot>& slots, const request& wanted) {
  return !keeps_size(slots, wanted);
}

request with_tensor(int size, int confined) {
  return {.axes = {{"data", any}, {"tensor", size}}, .confined = confined};
}

/// A size that fits, and often leaves spares. False if there is none.
bool draw_size(dice& roll, const std::vector<slot>& slots, request& wanted, int most) {
  int step = stint::detail::fixed_size(wanted.axes);
  for (const auto& each : wanted.overlays) step = std::lcm(step, stint::detail::fixed_size(each));
  const int steps = std::min(capacity(slots, wanted.confined), most) / step;
  if (steps == 0) return false;
  wanted.ranks = step * roll.between((steps + 1) / 2, steps);
  return true;
}

/// `trial` says whether the optimum was reached, or nothing if the mesh does not fit.
template <class Trial>
row count_optimal(const family& kind, Trial trial) {
  dice roll{1};
  int optimal = 0;
  for (int done = 0; done < trials;) {
    const auto slots = random_cluster(
        roll, {roll.between(8, 14), roll.one_of(kind.host_sizes), kind.splits_domains, 7});
    auto wanted = roll.one_of(kind.meshes);
    if (!draw_size(roll, slots, wanted, wanted.axes.size() == 1 ? 9 : 12)) continue;
    const std::optional<bool> is_optimal = trial(roll, slots, wanted);
    done += is_optimal ? 1 : 0;
    optimal += is_optimal.value_or(false) ? 1 : 0;
  }
  return {kind.name, static_cast<double>(optimal), trials};
}

row compare_traffic(const family& kind) {
  return count_optimal(
      kind,
      [&](dice& /*roll*/, const std::vector<slot>& slots,
          const request& wanted) -> std::optional<bool> {
        if (!kind.admits(slots, wanted)) return {};
        return exhaustive::least_traffic{slots, wanted}.is_reached_by(place(slots, wanted).ranks);
      });
}

row compare_moves(const family& kind) {
  return count_optimal(
      kind,
      [&](dice& roll, const std::vector<slot>& before, request wanted) -> std::optional<bool> {
        const auto slots =
            after_faults(roll, before, place(before, wanted).ranks, roll.between(1, 3));
        wanted.previous_size = wanted.ranks;
        if (!draw_size(roll, slots, wanted, 8) || !kind.admits(slots, wanted)) return {};
        return exhaustive::fewest_moves{slots, wanted}.is_reached_by(place(slots, wanted).ranks);
      });
}

std::vector<row> compare_with_searches() {
  const std::vector<std::vector<int>> uneven{{1, 2, 3}, {1, 2, 4}, {2, 3, 4}, {2}, {3}};
  const request stages_inside{.axes = {{"data", any}, {"pipeline", 2}, {"tensor", 2}},
                              .confined = 4};
  const request experts{
      .axes = with_tensor(2, 2).axes, .overlays = {{{"shard", any}, {"expert", 4}}}, .confined = 4};
  const request stages_outside{.axes = {{"pipeline", 2}, {"data", any}, {"tensor", 2}},
                               .confined = 2};
  const request stages_apart{.axes = stages_inside.axes, .confined = 2};
  const request data_inside{.axes = {{"pipeline", 2}, {"data", any}}};
  const std::vector<request> any_tensor{with_tensor(2, 2), with_tensor(3, 3), with_tensor(4, 4)};
  const std::vector<request> several_runs{stages_outside, stages_apart};
  const std::vector<std::vector<int>> even{{2}, {4}, {2, 4}};
  return {
      compare_traffic({"traffic: data, uneven hosts", {request{}}, uneven}),
      compare_traffic(
          {"traffic: tensor groups on uneven hosts", any_tensor, uneven, fits_on_hosts}),
      compare_traffic({"traffic: tensor groups of whole hosts",
                       {with_tensor(2, 2), with_tensor(4, 4), with_tensor(6, 6)},
                       {{1}, {2}}}),
      compare_traffic({"traffic: three axes or experts, confined", {stages_inside, experts}, even}),
      compare_traffic(
          {"traffic: groups from parts of hosts", any_tensor, uneven, needs_parts_of_hosts}),
      compare_traffic({"traffic: inner groups between domains",
                       {stages_outside, stages_apart, data_inside},
                       even}),
      compare_traffic({.name = "traffic: domains over several switches",
                       .meshes = {request{}, with_tensor(2, 2)},
                       .host_sizes = even,
                       .splits_domains = true}),
      compare_moves(
          {"moves: nothing is confined", {request{}, with_tensor(3, 1), data_inside}, uneven}),
      compare_moves({"moves: one confined run a replica",
                     {with_tensor(2, 2), with_tensor(3, 3), stages_inside},
                     uneven}),
      compare_moves({"moves: several runs a replica", several_runs, uneven, keeps_size}),
      compare_moves({"moves: several runs a replica, shrinking", several_runs, uneven, shrinks}),
  };
}

/// The median of five, in processor time: placement has one thread and never waits.
row time_placing(std::string name, const std::vector<slot>& slots, const request& wanted,
                 double target) {
  std::vector<double> times;
  for (int left = 5; left > 0; --left) {
    const auto start = std::clock();
    place(slots, wanted);
    times.push_back(static_cast<double>(std::clock() - start) / CLOCKS_PER_SEC);
  }
  std::ranges::sort(times);
  return {std::move(name), times[2], target, true};
}

void time_cluster(std::vector<row>& rows, int gpus, bool is_worn, double target) {
  dice roll{1};
  const auto slots = nvl72_cluster(roll, gpus, is_worn);
  const auto time = [&](std::string_view what, const std::vector<slot>& present,
                        const request& wanted) {
    const auto name =
        fmt::format("time: {} GPUs, {} racks, {}", gpus, is_worn ? "uneven" : "even", what);
    rows.push_back(time_placing(name, present, wanted, target));
  };
  request large{
      .axes = {{"pipeline", 4}, {"data", any}, {"tensor", 8}}, .confined = 8, .spares = gpus / 20};
  time("three axes", slots, large);
  // A choice of half the cluster is the hardest.
  time("data on half", slots, {.ranks = gpus / 2});
  auto apart = slots;
  for (auto& each : apart) each.where.nvlink_domain.clear();
  time("no domains", apart, {.ranks = gpus / 2});

  const auto ranks = place(slots, large).ranks;
  large.spares = 0;
  large.ranks = large.previous_size = static_cast<int>(ranks.size());
  time("after faults", after_faults(roll, slots, ranks, gpus / 1000), large);
}

void print_table(const std::vector<row>& rows) {
  fmt::print("{:<48} {:>20} {:>12}\n", "", "result", "target");
  for (const auto& each : rows) {
    const auto text = [&](double value, std::string_view optimal) {
      return each.is_time ? fmt::format("{:.1f} ms", 1000 * value)
                          : fmt::format("{}{}", value, optimal);
    };
    fmt::print("{:<48} {:>20} {:>12}{}\n", each.name,
               text(each.value, fmt::format(" of {} optimal", trials)), text(each.target, ""),
               each.is_missed() ? "  missed" : "");
  }
}

void print_json(const std::vector<row>& rows) {
  fmt::print(R"({{"trials":{},"rows":[)", trials);
  for (std::string_view comma; const auto& each : rows) {
    fmt::print(R"({}{{"name":"{}","{}":{},"target":{},"missed":{}}})", comma, each.name,
               each.is_time ? "seconds" : "optimal", each.value, each.target, each.is_missed());
    comma = ",";
  }
  fmt::print("]}}\n");
}

}  // namespace

int main(int argc, char** argv) {
  bool is_missed = false;
  const int failure = stint::guarded_main([&] {
    const bool as_json = argc == 2 && std::string_view{argv[1]} == "--json";
    if (argc > 1 && !as_json) throw stint::config_error{"usage: placement_bench [--json]"};
    auto rows = compare_with_searches();
    time_cluster(rows, 100'000, false, 1);
    time_cluster(rows, 100'000, true, 1);
    time_cluster(rows, 4096, true, 0.01);
    as_json ? print_json(rows) : print_table(rows);
    is_missed = std::ranges::any_of(rows, &row::is_missed);
  });
  return failure == stint::exit_status::success && is_missed ? stint::exit_status::failure
                                                             : failure;
}
