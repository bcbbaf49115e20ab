#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <map>
#include <utility>

#include <stint/checkpoint/detail/sharding/shard_map.hpp>
#include <stint/core/detail/json.hpp>
#include <stint/core/error.hpp>

// Sharding rules as files have them, and the checks that make those safe to evaluate.
namespace stint::detail {

inline json rules_to_json(const std::map<shard_rule, range_set>& rules) {
  auto list = json::array();
  for (const auto& [rule, places] : rules) {
    list.emplace_back(json_writer::write(rule))["places"] = places.edges;
  }
  return list;
}

inline std::map<shard_rule, range_set> rules_from_json(const json& list) {
  std::map<shard_rule, range_set> rules;
  for (const auto& each : list.get_ref<const json::array_t&>()) {
    std::pair<shard_rule, range_set> entry;
    json_reader::read(each, entry.first);
    json_reader::read(each, entry.second);
    rules.insert(std::move(entry));
  }
  return rules;
}

/// Whether the places are those of some of that many ranks.
inline bool are_possible(const range_set& places, strided_axis axis, int ranks) {
  const auto& edges = places.edges;
  return axis.stride > 0 && axis.size > 0 && ranks % (std::int64_t{axis.stride} * axis.size) == 0 &&
         !edges.empty() && edges.size() % 2 == 0 && edges.front() >= 0 && edges.back() <= ranks &&
         std::ranges::adjacent_find(edges, std::greater_equal{}) == edges.end();
}

/// Whether the rule's part at that index lies within the shape.
inline bool is_possible(const shard_rule& rule, int index, const dims& shape) {
  constexpr auto far = std::int64_t{1} << 60U;
  const auto is_near = [](std::int64_t number) { return -far < number && number < far; };
  if (rule.offsets.size() != shape.size() || rule.extents.size() != shape.size()) return false;
  if (shape.empty())
    return rule.axis.size == 1 && rule.slice == (rule.slice.empty() ? dims{} : dims{0, 1});
  if (rule.dimension >= shape.size() || (!rule.slice.empty() && rule.slice.size() != 2) ||
      !std::ranges::all_of(rule.offsets, is_near) || !std::ranges::all_of(rule.slice, is_near) ||
      rule.length() <= 0 || rule.length() > far / rule.axis.size) {
    return false;
  }
  const auto here = rule.moved_by(index);
  return fits({here.offsets, here.extents}, shape) &&
         (here.slice.empty() || (here.slice[0] >= 0 && here.slice[1] <= volume(here.extents)));
}

/// Throws `damage_error` unless every piece lies within its tensor, with one of that many ranks.
inline void require_possible(const shard_map& stored, int ranks) {
  for (const auto& [id, group] : stored.groups) {
    if (group.names().empty() || !is_valid_shape(group.shape))
      throw damage_error{"it has an impossible group of tensors"};
  }
  for (const auto& [rule, places] : stored.rules) {
    const auto group = stored.groups.find(rule.group);
    if (group == stored.groups.end()) throw damage_error{"it has a rule for no tensor"};
    bool is_sound = are_possible(places, rule.axis, ranks);
    for (std::size_t i = 0; is_sound && i < places.edges.size(); i += 2) {
      // Parts move in one direction, so those at the lowest and the highest index tell.
      const int size = rule.axis.size;
      const int first = places.edges[i];
      const int last = places.edges[i + 1] - 1;
      const bool wraps = first / size != last / size;
      is_sound = is_possible(rule, wraps ? 0 : first % size, group->second.shape) &&
                 is_possible(rule, wraps ? size - 1 : last % size, group->second.shape);
    }
    if (is_sound) continue;
    throw damage_error{"its entry for tensor '" + group->second.names()[0] + "' is impossible"};
  }
}

}  // namespace stint::detail
