#pragma once

#include <algorithm>
#include <functional>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include <stint/comm/communicator.hpp>
#include <stint/core/mesh.hpp>
#include <stint/elastic/detail/roles.hpp>

// Works out a generation's groups as splits of the world: their names, members and settings.
namespace stint::detail {

using settings_by_group = std::map<std::string, group_settings>;

/// What settings and metrics call the world. As a split, its name is empty.
inline constexpr const char* world_name = "world";

inline group_settings settings_for(const std::string& name, const settings_by_group& all) {
  const auto found = all.find(name);
  return found != all.end() ? found->second : group_settings{};
}

inline std::string settings_text(const group_settings& own) {
  const auto text = [](std::optional<int> value) { return value ? std::to_string(*value) : "*"; };
  return "ctas=" + text(own.min_ctas) + "-" + text(own.max_ctas) +
         ",traffic_class=" + text(own.traffic_class) + (own.high_priority ? ",high_priority" : "");
}

/// The ranks that differ from this one only on those axes, in rank order. Its name joins the axes
/// with '+', in the order of `mesh::axes`.
inline planned_split group_over(const mesh& ranks, std::vector<std::string> axes) {
  planned_split group{.color = ranks.across_others(axes).index};
  for (const auto& each : ranks.axes()) {
    const auto mentions = std::ranges::count(axes, each.name);
    if (mentions > 1) throw config_error{"a group names the axis '" + each.name + "' twice"};
    if (mentions == 1) group.name += (group.name.empty() ? "" : "+") + each.name;
  }
  if (axes.empty()) throw config_error{"a group needs at least one axis"};
  group.sends = axes.size() == 1 && divides_model(ranks, axes[0]);
  std::ranges::sort(axes, std::greater{}, [&](const auto& name) { return ranks.stride_of(name); });
  for (const auto& name : axes) {
    const auto [index, count] = ranks.along(name);
    group.place = {group.place.index * count + index, group.place.count * count};
  }
  return group;
}

/// The group of the `chosen` ranks in their order, or of this rank alone if it is not among them.
inline planned_split group_of(const mesh& ranks, const std::string& name,
                              const std::vector<int>& chosen, const group_settings& settings = {}) {
  if (name.empty() || name == world_name || name.find('+') != std::string::npos ||
      std::ranges::count(ranks.axes(), name, &axis::name) > 0) {
    throw config_error{"'" + name + "' cannot name a group of chosen ranks; give it a name " +
                       "without '+' that is neither an axis nor 'world'"};
  }
  for (std::set<int> seen; const int rank : chosen) {
    if (rank >= 0 && rank < ranks.size() && seen.insert(rank).second) continue;
    throw config_error{"the group '" + name + "' has rank " + std::to_string(rank) +
                       ", which is repeated or not among the " + std::to_string(ranks.size())};
  }
  const auto own = std::ranges::find(chosen, ranks.rank());
  if (own == chosen.end()) return {.name = name, .color = ranks.rank(), .settings = settings};
  const position place{static_cast<int>(own - chosen.begin()), static_cast<int>(chosen.size())};
  return {.name = name, .color = chosen[0], .place = place, .settings = settings};
}

/// The group that has this name in the job's settings.
inline planned_split group_named(const mesh& ranks, const std::string& name) {
  std::vector<std::string> axes(1);
  for (const char letter : name) {
    if (letter == '+') {
      axes.emplace_back();
    } else {
      axes.back() += letter;
    }
  }
  try {
    auto group = group_over(ranks, axes);
    if (group.name != name) throw config_error{"its name is '" + group.name + "'"};
    return group;
  } catch (const config_error& problem) {
    throw config_error{"there are settings for an unknown group '" + name + "': " + problem.what()};
  }
}

/// The groups that are made with the world: one for each axis that does not span it, and any other
/// that has settings. Throws `config_error` for settings of an unknown group.
inline std::vector<planned_split> plan_groups(const mesh& ranks,
                                              const settings_by_group& settings) {
  std::vector<planned_split> groups;
  for (const auto& [name, size] : ranks.axes()) {
    if (size < ranks.size() && !settings.contains(name))
      groups.push_back(group_over(ranks, {name}));
  }
  for (const auto& [name, own] : settings) {
    if (name != world_name || std::ranges::count(ranks.axes(), name, &axis::name) > 0)
      groups.emplace_back(group_named(ranks, name)).settings = own;
  }
  return groups;
}

}  // namespace stint::detail
