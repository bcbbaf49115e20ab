#pragma once

#include <utility>
#include <vector>

#include <stint/core/mesh.hpp>

namespace stint::detail {

/// Tells which ranks send to each other if each group of each axis forms a ring in rank order, as
/// in placement's traffic model.
class axis_rings {
 public:
  explicit axis_rings(const mesh& ranks) {
    for (const auto& [name, size] : ranks.axes()) {
      if (size > 1) axes_.emplace_back(ranks.stride_of(name), size);
    }
  }

  std::vector<int> neighbours_of(int rank) const {
    std::vector<int> found;
    for (const auto& [stride, size] : axes_) {
      const int index = rank / stride % size;
      for (const int step : {1, size - 1})
        found.push_back(rank + ((index + step) % size - index) * stride);
    }
    return found;
  }

 private:
  std::vector<std::pair<int, int>> axes_;  ///< The stride and the size of each.
};

}  // namespace stint::detail
