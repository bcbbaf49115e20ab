#include <algorithm>
#include <string>
#include <vector>

#include <stint/core/mesh.hpp>

namespace stint {
namespace detail {

inline std::vector<placed_axis> place_axes(const std::vector<axis>& axes, int ranks) {
  const int fixed = fixed_size(axes);
  bool is_outside_elastic = std::ranges::count(axes, axis::elastic, &axis::size) > 0;
  if (is_outside_elastic ? ranks % fixed != 0 : ranks != fixed) {
    throw config_error{std::to_string(ranks) + " ranks do not fill a mesh whose fixed axes take " +
                       std::to_string(fixed)};
  }
  std::vector<placed_axis> placed;
  for (int stride = ranks; const auto& [name, size] : axes) {
    const bool is_elastic = size == axis::elastic;
    const int count = is_elastic ? ranks / fixed : size;
    is_outside_elastic = is_outside_elastic && !is_elastic;
    placed.push_back({{name, count}, stride /= count, is_elastic, is_outside_elastic});
  }
  return placed;
}

/// Whether two axes group the same ranks, also in a world of another size if it `can_resize`.
inline bool group_alike(const placed_axis& one, const placed_axis& other, bool can_resize) {
  if (one.size != other.size || one.is_elastic != other.is_elastic) return false;
  if (one.size == 1 && !one.is_elastic) return true;
  return one.stride == other.stride &&
         (!can_resize || one.has_elastic_stride == other.has_elastic_stride);
}

inline bool can_resize(const std::vector<axis>& axes,
                       const std::vector<std::vector<axis>>& overlays) {
  const auto stretches = [](const std::vector<axis>& each) {
    return std::ranges::count(each, axis::elastic, &axis::size) > 0;
  };
  return stretches(axes) && std::ranges::all_of(overlays, stretches);
}

void require_stages_apart(int ranks, const std::vector<axis>& axes,
                          const std::vector<std::vector<axis>>& overlays) {
  const auto placed = place_axes(axes, ranks);
  const auto stages = std::ranges::find(placed, "pipeline", &axis::name);
  if (stages == placed.end() || stages->size == 1) return;
  const auto has_stages = [&](const placed_axis& each) {
    return group_alike(each, *stages, can_resize(axes, overlays));
  };
  for (const auto& overlay : overlays) {
    if (overlay.empty() || std::ranges::any_of(place_axes(overlay, ranks), has_stages)) continue;
    throw config_error{"the overlay with '" + overlay.back().name +
                       "' mixes the stages of 'pipeline', so a collective in one of its groups "
                       "would hang; give it the axis 'pipeline' too, in the same place"};
  }
}

}  // namespace detail

mesh::mesh(int rank, int size, const std::vector<axis>& axes,
           const std::vector<std::vector<axis>>& overlays)
    : rank_{rank}, size_{size} {
  if (rank < 0 || rank >= size) {
    throw config_error{"there is no rank " + std::to_string(rank) + " among " +
                       std::to_string(size) + "; ranks count from 0"};
  }
  meshes_.push_back(detail::place_axes(axes, size));
  for (const auto& each : overlays) meshes_.push_back(detail::place_axes(each, size));
  for (const auto& placed : meshes_) {
    for (const auto& each : placed) {
      const auto& first = find(each.name);
      if (&first == &each) axes_.push_back({each.name, each.size});
      if (detail::group_alike(first, each, detail::can_resize(axes, overlays))) continue;
      throw config_error{"two meshes have an axis '" + each.name +
                         "' that does not group the same ranks at every world size; give it the "
                         "same size and the same place in both, or give each its own name"};
    }
  }
}

position mesh::along(std::string_view name) const {
  const auto& found = find(name);
  return {found.index_of(rank_), found.size};
}

int mesh::stride_of(std::string_view name) const { return find(name).stride; }

bool mesh::is_elastic(std::string_view name) const { return find(name).is_elastic; }

bool mesh::shares_coordinates(int other, const std::vector<std::string>& named) const {
  return std::ranges::all_of(named, [&](const std::string& name) {
    return find(name).index_of(other) == find(name).index_of(rank_);
  });
}

position mesh::across_others(const std::vector<std::string>& named) const {
  const auto is_named = [&](const axis& each) { return std::ranges::count(named, each.name) > 0; };
  for (const auto& placed : meshes_) {
    const auto has = [&](const std::string& name) {
      return std::ranges::count(placed, name, &axis::name) > 0;
    };
    if (!std::ranges::all_of(named, has)) continue;
    position result;
    for (const auto& each : placed) {
      if (is_named(each)) continue;
      result = {result.index * each.size + each.index_of(rank_), result.count * each.size};
    }
    return result;
  }
  std::string names;
  for (const auto& name : named) names += (names.empty() ? "'" : ", '") + find(name).name + "'";
  throw config_error{"the axes " + names + " are of different meshes; name those of one"};
}

const detail::placed_axis& mesh::find(std::string_view name) const {
  for (const auto& placed : meshes_) {
    const auto found = std::ranges::find(placed, name, &axis::name);
    if (found != placed.end()) return *found;
  }
  throw config_error{"the mesh has no axis '" + std::string{name} + "'"};
}

}  // namespace stint
