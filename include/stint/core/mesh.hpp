#pragma once

#include <algorithm>
#include <cstdint>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <stint/core/box.hpp>
#include <stint/core/error.hpp>

namespace stint {

struct axis {
  /// The size of the one axis that takes whatever ranks the others leave.
  static constexpr int elastic = 0;

  std::string name;
  int size = elastic;
};

/// A rank's place among several: `index` of `count`.
struct position {
  int index = 0;
  int count = 1;

  /// This rank's part of `total` items. Parts differ in size by at most one.
  flat_range share_of(std::int64_t total) const {
    const auto edge = [&](std::int64_t i) {
      return total / count * i + std::min(i, total % count);
    };
    return {edge(index), edge(index + 1)};
  }

  bool operator==(const position&) const = default;
};

namespace detail {

/// The product of the fixed axes. Every legal world size is a multiple of it.
inline int fixed_size(const std::vector<axis>& axes) {
  if (std::ranges::count(axes, axis::elastic, &axis::size) > 1) {
    throw config_error{"a mesh can have only one elastic axis"};
  }
  int product = 1;
  for (const auto& [name, size] : axes) {
    if (size < 0 || std::ranges::count(axes, name, &axis::name) > 1) {
      throw config_error{"mesh axis '" + name + "' is repeated or has a negative size"};
    }
    product *= std::max(size, 1);
  }
  return product;
}

}  // namespace detail

/// Ranks arranged on named axes, outermost first, as seen from one of them.
class mesh {
 public:
  mesh() : mesh{0, 1} {}

  /// `overlays` arrange the same ranks in further ways, as experts need. No two axes share a name.
  mesh(int rank, int size, const std::vector<axis>& axes = {{"data"}},
       const std::vector<std::vector<axis>>& overlays = {})
      : rank_{rank}, size_{size} {
    if (rank < 0 || rank >= size) {
      throw config_error{"there is no rank " + std::to_string(rank) + " among " +
                         std::to_string(size) + "; ranks count from 0"};
    }
    arrange(axes, 0);
    for (int number = 0; const auto& each : overlays) arrange(each, ++number);
  }

  int rank() const { return rank_; }
  int size() const { return size_; }
  /// Those of the overlays come last.
  const std::vector<axis>& axes() const { return axes_; }

  position along(std::string_view name) const {
    const auto& found = find(name);
    return {found.index_of(rank_), found.size};
  }

  /// Whether its size follows the world's.
  bool is_elastic(std::string_view name) const { return find(name).is_elastic; }

  /// Whether rank `other` is where this one is on all the `named` axes.
  bool shares_coordinates(int other, const std::vector<std::string>& named) const {
    return std::ranges::all_of(named, [&](const std::string& name) {
      return find(name).index_of(other) == find(name).index_of(rank_);
    });
  }

  /// The place among the ranks that share this rank's coordinates on the `named` axes, which must
  /// be of one arrangement.
  position across_others(const std::vector<std::string>& named) const {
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

 private:
  struct placed_axis : axis {
    int stride;
    int arrangement;
    bool is_elastic;

    int index_of(int rank) const { return rank / stride % size; }
  };

  void arrange(const std::vector<axis>& axes, int arrangement) {
    const int fixed = detail::fixed_size(axes);
    const bool stretches = std::ranges::count(axes, axis::elastic, &axis::size) > 0;
    if (stretches ? size_ % fixed != 0 : size_ != fixed) {
      throw config_error{std::to_string(size_) +
                         " ranks do not fill a mesh whose fixed axes take " +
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

  const placed_axis& find(std::string_view name) const {
    const auto found = std::ranges::find(placed_, name, &axis::name);
    if (found == placed_.end())
      throw config_error{"the mesh has no axis '" + std::string{name} + "'"};
    return *found;
  }

  int rank_;
  int size_;
  std::vector<axis> axes_;
  std::vector<placed_axis> placed_;
};

}  // namespace stint
