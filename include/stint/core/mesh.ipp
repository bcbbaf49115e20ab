#include <algorithm>
#include <string>

#include <stint/core/mesh.hpp>

namespace stint {

mesh::mesh(int rank, int size, const std::vector<axis>& axes,
           const std::vector<std::vector<axis>>& overlays)
    : rank_{rank}, size_{size} {
  if (rank < 0 || rank >= size) {
    throw config_error{"there is no rank " + std::to_string(rank) + " among " +
                       std::to_string(size) + "; ranks count from 0"};
  }
  arrange(axes, 0);
  for (int number = 0; const auto& each : overlays) arrange(each, ++number);
}

position mesh::along(std::string_view name) const {
  const auto& found = find(name);
  return {found.index_of(rank_), found.size};
}

bool mesh::is_elastic(std::string_view name) const { return find(name).is_elastic; }

bool mesh::shares_coordinates(int other, const std::vector<std::string>& named) const {
  return std::ranges::all_of(named, [&](const std::string& name) {
    return find(name).index_of(other) == find(name).index_of(rank_);
  });
}

position mesh::across_others(const std::vector<std::string>& named) const {
  const int arrangement = named.empty() ? 0 : find(named[0]).arrangement;
  for (const auto& name : named) {
    if (find(name).arrangement == arrangement) continue;
    throw config_error{"the axes '" + named[0] + "' and '" + name + "' are of different meshes"};
  }
  position result;
  for (const auto& each : placed_) {
    if (each.arrangement != arrangement || std::ranges::count(named, each.name) > 0) continue;
    result = {result.index * each.size + each.index_of(rank_), result.count * each.size};
  }
  return result;
}

void mesh::arrange(const std::vector<axis>& axes, int arrangement) {
  const int fixed = detail::fixed_size(axes);
  const bool has_elastic_axis = std::ranges::count(axes, axis::elastic, &axis::size) > 0;
  if (has_elastic_axis ? size_ % fixed != 0 : size_ != fixed) {
    throw config_error{std::to_string(size_) + " ranks do not fill a mesh whose fixed axes take " +
                       std::to_string(fixed)};
  }
  for (int stride = size_; const auto& [name, size] : axes) {
    if (std::ranges::count(axes_, name, &axis::name) > 0) {
      throw config_error{"two meshes have an axis '" + name + "'; give each its own name"};
    }
    axes_.push_back({name, size == axis::elastic ? size_ / fixed : size});
    placed_.push_back(
        {axes_.back(), stride /= axes_.back().size, arrangement, size == axis::elastic});
  }
}

const mesh::placed_axis& mesh::find(std::string_view name) const {
  const auto found = std::ranges::find(placed_, name, &axis::name);
  if (found == placed_.end())
    throw config_error{"the mesh has no axis '" + std::string{name} + "'"};
  return *found;
}

}  // namespace stint
