#pragma once

#include <fmt/format.h>

#include <algorithm>
#include <string>
#include <vector>

#include <stint/core/printable.hpp>
#include <stint/topology/hostlist.hpp>

#include "plan.hpp"

// A plan as tables for the terminal.
namespace placing {

/// Writes ascending numbers as in `0-3,8`.
inline std::string ranges_of(const std::vector<int>& numbers) {
  std::vector<std::string> parts;
  for (int first = 0, last = 0; first < std::ssize(numbers); first = ++last) {
    while (last + 1 < std::ssize(numbers) && numbers[last + 1] == numbers[last] + 1) ++last;
    parts.push_back(first == last ? fmt::to_string(numbers[first])
                                  : fmt::format("{}-{}", numbers[first], numbers[last]));
  }
  return parts.empty() ? "none" : fmt::to_string(fmt::join(parts, ","));
}

/// Such as `data=64,tensor=4`.
inline std::string sizes_of(const plan& chosen) {
  std::vector<std::string> parts;
  for (const auto& each : chosen.model.axes())
    parts.push_back(fmt::format("{}={}", each.name, each.size));
  return fmt::to_string(fmt::join(parts, ","));
}

using cells = std::vector<std::string>;

/// `alignment` has a `<` or `>` for each column.
inline void print_columns(const std::vector<cells>& rows, const std::string& alignment) {
  std::vector<std::size_t> widths(alignment.size());
  for (const auto& row : rows) {
    for (std::size_t at = 0; at < row.size(); ++at)
      widths[at] = std::max(widths[at], row[at].size());
  }
  fmt::print("\n");
  for (const auto& row : rows) {
    std::string line;
    for (std::size_t at = 0; at < row.size(); ++at) {
      line += alignment[at] == '<' ? fmt::format("{:<{}}  ", row[at], widths[at])
                                   : fmt::format("{:>{}}  ", row[at], widths[at]);
    }
    fmt::print("{}\n", stint::printable(line.substr(0, line.find_last_not_of(' ') + 1)));
  }
}

inline void print_racks(const plan& chosen) {
  std::vector<cells> rows{
      {"NVLink domain", "hosts", "slots", "spares", "ranks", "hosts with spares"}};
  for (const auto& rack : chosen.racks()) {
    std::vector<int> ranks;
    std::vector<std::string> idle;
    for (const auto& host : rack.hosts) {
      for (const int each : host) {
        if (chosen.rank_of[each] >= 0)
          ranks.push_back(chosen.rank_of[each]);
        else
          idle.push_back(chosen.slots[each].host);
      }
    }
    std::ranges::sort(ranks);
    rows.push_back({label_of(rack), fmt::to_string(rack.hosts.size()), fmt::to_string(rack.slots),
                    fmt::to_string(idle.size()), ranges_of(ranks),
                    ranks.empty() ? "all" : stint::topology::compress_hostlist(idle)});
  }
  print_columns(rows, "<>>><<");
}

inline void print_traffic(const plan& chosen) {
  const auto placed = chosen.model.predict(chosen.placed.ranks);
  const auto by_name = chosen.model.predict(chosen.hostname_order());
  std::vector<cells> rows{{"axis", "buffers sent within", "placed", "in hostname order"}};
  for (int axis = 0; axis < std::ssize(placed); ++axis) {
    const auto add = [&](const std::string& where, double one, double other) {
      if (one + other == 0) return;
      rows.push_back(
          {placed[axis].name, where, fmt::format("{:.1f}", one), fmt::format("{:.1f}", other)});
    };
    for (int level = 0; level < chosen.model.levels(); ++level) {
      add(chosen.model.level_name(level), placed[axis].by_level[level],
          by_name[axis].by_level[level]);
    }
    add("(of these, off rail)", placed[axis].off_rail, by_name[axis].off_rail);
  }
  if (rows.size() > 1) print_columns(rows, "<<>>");
}

inline void print_table(const plan& chosen) {
  fmt::print("mesh      {}\nranks     {}\nspares    {}\n", sizes_of(chosen), chosen.size(),
             chosen.placed.spares.size());
  if (chosen.wanted.confined == 1) {
    fmt::print("confined  nothing\n");
  } else {
    fmt::print(
        "confined  {}: each run of {} ranks is in one NVLink domain, which strands {} slots\n",
        fmt::join(chosen.confined_axes(), ", "), chosen.wanted.confined, chosen.stranded());
  }
  if (chosen.moved)
    fmt::print("moved     {} ranks: {}\n", chosen.moved->size(), ranges_of(*chosen.moved));
  print_racks(chosen);
  print_traffic(chosen);
}

}  // namespace placing
