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

/// Ranks arranged on named axes, outermost first, as seen from one of them.
class mesh {
 public:
  mesh() : mesh{0, 1} {}

  mesh(int rank, int size, std::vector<axis> axes = {{"data"}})
      : rank_{rank}, size_{size}, axes_{std::move(axes)} {
    const int fixed = fixed_size(axes_);
    const auto stretched = std::ranges::find(axes_, axis::elastic, &axis::size);
    if (rank < 0 || rank >= size) {
      throw config_error{"there is no rank " + std::to_string(rank) + " among " +
                         std::to_string(size) + "; ranks count from 0"};
    }
    if (stretched == axes_.end() ? size != fixed : size % fixed != 0) {
      throw config_error{std::to_string(size) + " ranks do not fill a mesh whose fixed axes take " +
                         std::to_string(fixed)};
    }
    if (stretched != axes_.end()) stretched->size = size / fixed;
  }

  /// The product of the fixed axes. Every legal world size is a multiple of it.
  static int fixed_size(const std::vector<axis>& axes) {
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

  int rank() const { return rank_; }
  int size() const { return size_; }
  const std::vector<axis>& axes() const { return axes_; }

  position along(std::string_view name) const {
    int stride = size_;
    for (const auto& each : axes_) {
      stride /= each.size;
      if (each.name == name) return {rank_ / stride % each.size, each.size};
    }
    throw config_error{"the mesh has no axis '" + std::string{name} + "'"};
  }

  /// The place among the ranks that share this rank's coordinates on the `named` axes.
  position across_others(const std::vector<std::string>& named) const {
    for (const auto& name : named) along(name);
    position result;
    for (const auto& each : axes_) {
      if (std::ranges::count(named, each.name) > 0) continue;
      result = {result.index * each.size + along(each.name).index, result.count * each.size};
    }
    return result;
  }

 private:
  int rank_;
  int size_;
  std::vector<axis> axes_;
};

}  // namespace stint
