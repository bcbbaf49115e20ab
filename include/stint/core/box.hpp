#pragma once

#include <cstdint>
#include <vector>

namespace stint {

/// One number per dimension, outermost first.
using dims = std::vector<std::int64_t>;

/// A rectangular part of a tensor, stored row-major.
struct box {
  dims offsets{};
  dims extents{};

  bool operator==(const box&) const = default;
};

/// The elements [begin, end) of a tensor in row-major order, as ZeRO divides them.
struct flat_range {
  std::int64_t begin = 0;
  std::int64_t end = 0;

  bool operator==(const flat_range&) const = default;
};

}  // namespace stint
