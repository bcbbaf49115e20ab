#pragma once

#include <algorithm>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include <stint/core/box.hpp>
#include <stint/core/config.hpp>
#include <stint/core/error.hpp>

namespace stint {

/// A named dimension of a `mesh`, such as "data" or "tensor".
struct axis {
  /// The size of the one axis that takes whatever ranks the others leave.
  static constexpr int elastic = 0;

  std::string name;
  int size = elastic;
};

/// A rank's place among several: `index` of `count`. An index of `count` has no part in anything.
struct position {
  int index = 0;
  int count = 1;

  /// This rank's part of `total` items. Parts differ in size by at most one.
  flat_range share_of(std::int64_t total) const {
    const auto edge = [&](std::int64_t i) {
      return total / count * i + std::min(i, total % count);
    };
    return {edge(index), edge(std::min(index + 1, count))};
  }

  bool operator==(const position&) const = default;
};

namespace detail {

/// The most ranks that a job or a mesh's fixed axes can have.
inline constexpr int max_ranks = 1 << 18;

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
    if (size > max_ranks / product) {
      throw config_error{"with '" + name + "' of " + std::to_string(size) +
                         ", the mesh's axes multiply to more than the limit of " +
                         std::to_string(max_ranks) + " ranks"};
    }
    product *= std::max(size, 1);
  }
  return product;
}

/// An axis of a mesh in a world of a known size.
struct placed_axis : axis {
  int stride;
  bool is_elastic;
  /// Whether the stride follows the world's size, as it does outside the elastic axis.
  bool has_elastic_stride;

  int index_of(int rank) const { return rank / stride % size; }
};

/// Throws `config_error` unless each overlay keeps the stages of the axis "pipeline" apart. Stages
/// are never in the same layer together, so a collective of a group across them would hang.
STINT_INLINE void require_stages_apart(int ranks, const std::vector<axis>& axes,
                                       const std::vector<std::vector<axis>>& overlays);

}  // namespace detail

/// The ranks of a job arranged on named axes, outermost first, as seen from one rank. Layouts and
/// communicator groups refer to its axes.
class mesh {
 public:
  mesh() : mesh{0, 1} {}

  /// `overlays` arrange the same ranks in further ways, as experts need. Meshes may share an axis,
  /// which must then group the same ranks in each of them at every world size.
  STINT_INLINE mesh(int rank, int size, const std::vector<axis>& axes = {{"data"}},
                    const std::vector<std::vector<axis>>& overlays = {});

  int rank() const { return rank_; }
  int size() const { return size_; }
  /// Each axis once, with those that only overlays have last.
  const std::vector<axis>& axes() const { return axes_; }

  STINT_INLINE position along(std::string_view name) const;

  /// How far apart the ranks of neighbours along the axis are.
  STINT_INLINE int stride_of(std::string_view name) const;

  /// Whether the axis's size follows the world's.
  STINT_INLINE bool is_elastic(std::string_view name) const;

  /// Whether rank `other` is where this one is on all the `named` axes.
  STINT_INLINE bool shares_coordinates(int other, const std::vector<std::string>& named) const;

  /// The place among the ranks that share this rank's coordinates on the `named` axes, which one of
  /// the meshes must all have.
  STINT_INLINE position across_others(const std::vector<std::string>& named) const;

 private:
  STINT_INLINE const detail::placed_axis& find(std::string_view name) const;

  int rank_;
  int size_;
  std::vector<axis> axes_;
  std::vector<std::vector<detail::placed_axis>> meshes_;
};

}  // namespace stint

#ifndef STINT_SEPARATE_COMPILATION
#include <stint/core/mesh.ipp>
#endif
