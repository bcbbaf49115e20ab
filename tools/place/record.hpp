#pragma once

#include <fmt/format.h>

#include <cerrno>
#include <fstream>
#include <map>
#include <string>
#include <system_error>
#include <utility>
#include <vector>

#include "json_output.hpp"
#include "plan.hpp"

// A plan as JSON, and back.
namespace placing {

/// Writes a mesh as on the command line.
inline std::string text_of(const std::vector<stint::axis>& axes) {
  std::vector<std::string> parts;
  parts.reserve(axes.size());
  for (const auto& [name, size] : axes) {
    parts.push_back(
        fmt::format("{}={}", name, size == stint::axis::elastic ? "*" : fmt::to_string(size)));
  }
  return fmt::to_string(fmt::join(parts, ","));
}

inline json json_of(const slot& each) {
  const auto& domain = each.where.nvlink_domain;
  return {{"host", each.host},
          {"gpu", each.index},
          {"nvlink_domain", domain.empty() ? json{} : json(domain)}};
}

inline json traffic_of(const plan& chosen, const std::vector<int>& ranks) {
  auto all = json::object();
  for (const auto& each : chosen.model.predict(ranks)) {
    for (int level = 0; const double sent : each.by_level)
      all[each.name][chosen.model.level_name(level++)] = sent;
    all[each.name]["off_rail"] = each.off_rail;
  }
  return all;
}

inline json json_of(const plan& chosen) {
  json all{{"mesh", text_of(chosen.wanted.axes)},
           {"confined",
            {{"axes", chosen.confined_axes()},
             {"run", chosen.wanted.confined},
             {"stranded", chosen.stranded()}}},
           {"ranks", json::array()},
           {"spares", json::array()},
           {"traffic",
            {{"placed", traffic_of(chosen, chosen.placed.ranks)},
             {"hostname_order", traffic_of(chosen, chosen.hostname_order())}}}};
  for (int rank = 0; rank < chosen.size(); ++rank) {
    auto entry = json_of(chosen.slots[chosen.placed.ranks[rank]]);
    entry["rank"] = rank;
    entry["coords"] = json::object();
    for (const auto& each : chosen.model.axes())
      entry["coords"][each.name] = rank / each.stride % each.size;
    all["ranks"].push_back(std::move(entry));
  }
  for (const int each : chosen.placed.spares) all["spares"].push_back(json_of(chosen.slots[each]));
  if (chosen.moved) all["moved"] = *chosen.moved;
  return all;
}

/// Gives the slots their ranks from the plan at `path`, and the request its size and confinement.
inline void read_previous(const std::string& path, std::vector<slot>& slots, request& wanted) try {
  std::ifstream file{path};
  if (!file)
    throw stint::config_error{fmt::format("{}: {}", path, std::generic_category().message(errno))};
  const auto previous = json::parse(file);
  if (const std::string mesh = previous.at("mesh"); mesh != text_of(wanted.axes)) {
    throw stint::config_error{
        fmt::format("{} places the mesh {}, not {}; leave out --previous to place afresh", path,
                    mesh, text_of(wanted.axes))};
  }
  std::map<std::pair<std::string, int>, int> ranks;
  for (const auto& each : previous.at("ranks"))
    ranks[{each.at("host"), each.at("gpu")}] = each.at("rank");
  for (auto& each : slots) {
    if (const auto found = ranks.find({each.host, each.index}); found != ranks.end())
      each.previous_rank = found->second;
  }
  wanted.previous_size = static_cast<int>(previous.at("ranks").size());
  wanted.confined = previous.at("confined").at("run");
} catch (const json::exception& problem) {
  throw stint::config_error{
      fmt::format("{} is not the output of stint place --json: {}", path, problem.what())};
} catch (const std::ios::failure& problem) {
  throw stint::config_error{fmt::format("{}: {}", path, problem.code().message())};
}

}  // namespace placing
