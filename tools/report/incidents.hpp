#pragma once

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cstddef>
#include <ctime>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include <stint/core/printable.hpp>
#include <stint/metrics/incident.hpp>

#include "json_output.hpp"
#include "markup.hpp"

// A run's incidents, which say the same on a terminal, in JSON and on a page.
namespace report {

inline std::string utc_text(double unix_time) {
  const auto whole = static_cast<std::time_t>(std::clamp(unix_time, 0.0, 2.5e11));
  std::tm parts{};
  ::gmtime_r(&whole, &parts);
  std::array<char, 32> text{};
  std::strftime(text.data(), text.size(), "%F %T UTC", &parts);
  return text.data();
}

inline std::string cost_text(const stint::incident& told) {
  auto text =
      fmt::format("{:.2f} s of the job, or {:.2f} rank-seconds", told.lost_seconds, told.lost);
  if (told.repeated_steps > 0) text += fmt::format(", with {} steps repeated", told.repeated_steps);
  return told.lost > 0 ? text : "nothing";
}

/// All but its time and what has happened, as labels with their lines.
inline auto parts_of(const stint::incident& told) {
  using lines = std::vector<std::string>;
  const auto or_nothing = [](const lines& some) { return some.empty() ? lines{"nothing"} : some; };
  const auto hosts = fmt::format("{}", fmt::join(told.hosts, ", "));
  return std::vector<std::pair<const char*, lines>>{
      {"host", hosts.empty() ? lines{} : lines{hosts}},
      {"evidence", told.evidence},
      {"stint did", or_nothing(told.actions)},
      {"cost", {cost_text(told)}},
      {"to do", or_nothing(told.to_do)}};
}

inline std::span<const stint::incident> latest(const std::vector<stint::incident>& all,
                                               std::size_t most) {
  return std::span{all}.last(std::min(most, all.size()));
}

inline void print_incidents(const std::vector<stint::incident>& all) {
  constexpr std::size_t most = 10;
  if (all.size() > most) fmt::print("\nthe last {} of {} incidents\n", most, all.size());
  for (const auto& each : latest(all, most)) {
    fmt::print("\n{}  {}\n", utc_text(each.time), stint::printable(each.what));
    for (auto [label, lines] : parts_of(each)) {
      for (const auto& line : lines)
        fmt::print("  {:<10} {}\n", std::exchange(label, ""), stint::printable(line));
    }
  }
}

inline json incidents_as_json(const std::vector<stint::incident>& all) {
  auto list = json::array();
  for (const auto& each : all) {
    list.push_back({{"kind", each.kind},
                    {"time", each.time},
                    {"generation", each.generation},
                    {"what", each.what},
                    {"hosts", each.hosts},
                    {"evidence", each.evidence},
                    {"actions", each.actions},
                    {"lost", each.lost},
                    {"lost_s", each.lost_seconds},
                    {"repeated_steps", each.repeated_steps},
                    {"to_do", each.to_do}});
  }
  return list;
}

inline std::string incidents_as_markup(const std::vector<stint::incident>& all) {
  constexpr std::size_t most = 200;
  if (all.empty()) return "<p>None.</p>\n";
  auto table = all.size() > most ? fmt::format("<p>The last {} of {}.</p>", most, all.size()) : "";
  table += "<table id='incidents'>";
  for (const auto& each : latest(all, most)) {
    table += fmt::format("\n<tbody><tr><th class='label'>{}<th>{}", utc_text(each.time),
                         as_markup(each.what));
    for (auto [label, lines] : parts_of(each)) {
      for (const auto& line : lines)
        table += fmt::format("<tr><td class='label'>{}<td>{}", std::exchange(label, ""),
                             as_markup(line));
    }
  }
  return table + "</table>\n";
}

}  // namespace report
