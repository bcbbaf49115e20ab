#pragma once

#include <fmt/core.h>

#include <algorithm>
#include <map>
#include <sstream>
#include <string>
#include <utility>
#include <vector>

#include <stint/elastic/detail/watchdog/dump_files.hpp>
#include <stint/elastic/dump.hpp>

namespace stint {
namespace detail {

using dump_group = std::vector<const rank_dump*>;

/// As in "ranks 0-2, 5".
inline std::string ranks_in(const dump_group& group) {
  if (group.size() == 1) return fmt::format("rank {}", group[0]->rank);
  std::string text = "ranks ";
  for (std::size_t first = 0, last = 0; first < group.size(); first = ++last) {
    while (last + 1 < group.size() && group[last + 1]->rank == group[last]->rank + 1) ++last;
    text += fmt::format("{}{}", first > 0 ? ", " : "", group[first]->rank);
    if (last > first) text += fmt::format("-{}", group[last]->rank);
  }
  return text;
}

/// Lines come from other programs, so only what is safe on a terminal is shown.
inline std::string listing(const std::string& title, const std::vector<std::string>& lines) {
  std::string text = lines.empty() ? "" : "  " + title + ":\n";
  for (auto line : lines) {
    std::ranges::replace_if(line, [](unsigned char c) { return c < ' ' || c > '~'; }, '?');
    text += fmt::format("    {:.160}\n", line);
  }
  return text;
}

inline std::vector<std::string> last_lines(const std::string& text, std::size_t most) {
  std::vector<std::string> lines;
  std::istringstream all{text};
  for (std::string line; std::getline(all, line);) {
    if (lines.size() == most) lines.erase(lines.begin());
    lines.push_back(line);
  }
  return lines;
}

inline std::string describe_group(const dump_group& group, bool shows_all_threads) {
  const auto& first = *group.front();
  auto text = fmt::format("{}: {}\n", ranks_in(group), first.phase);
  if (first.pid != 0) {
    text += fmt::format("  rank {} is process {} on {}", first.rank, first.pid, first.host);
    text += first.step < 0 ? "\n" : fmt::format(", after step {}\n", first.step);
  }
  for (const auto& each : first.threads) {
    const bool trains = &each == first.threads.data();
    if (!trains && !shows_all_threads) break;
    text += listing(trains ? "training thread" : "thread " + each.name, each.frames);
  }
  return text + listing("last collectives", first.collectives) +
         listing("end of standard error", last_lines(first.standard_error, 8));
}

}  // namespace detail

std::string to_json(const rank_dump& dump) { return detail::write_json(dump); }

std::string describe(const std::vector<rank_dump>& ranks) {
  std::map<std::string, std::map<int, const rank_dump*>> alike;
  for (const auto& each : ranks) {
    auto key = each.phase;
    // Where a waiting rank happens to spin or sleep says nothing.
    if (!each.threads.empty() && !each.phase.starts_with("waiting")) {
      for (const auto& frame : each.threads[0].frames) key += "\n" + frame;
    }
    alike[key][each.rank] = &each;
  }
  // Of two groups of one size, the one that waits is not at fault.
  std::multimap<std::pair<std::size_t, bool>, detail::dump_group> by_size;
  for (const auto& [key, members] : alike) {
    const std::pair order{members.size(), key.starts_with("waiting")};
    auto& group = by_size.emplace(order, detail::dump_group{})->second;
    for (const auto& [rank, each] : members) group.push_back(each);
  }

  constexpr std::size_t most_groups = 8;
  std::string text;
  for (std::size_t shown = 0; const auto& [order, group] : by_size) {
    const auto size = group.size();
    ++shown;
    const bool stands_out = shown == 1 && by_size.size() > 1 && by_size.count(order) == 1;
    if (stands_out) {
      text += fmt::format("{} {} out from the other {}\n\n", detail::ranks_in(group),
                          size == 1 ? "stands" : "stand", ranks.size() - size);
    }
    if (shown < most_groups || shown == by_size.size()) {
      text += detail::describe_group(group, stands_out) + "\n";
    } else if (shown == most_groups) {
      text += fmt::format("{} more groups are left out\n\n", by_size.size() - most_groups);
    }
  }
  return text;
}

}  // namespace stint
