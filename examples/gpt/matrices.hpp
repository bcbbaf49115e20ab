#pragma once

#include <cstddef>

namespace gpt {

/// `count` row-major matrices within larger ones, `step` elements apart.
template <class T>
struct matrices {
  T* data;
  std::size_t rows;
  std::size_t columns;
  std::size_t stride = columns;
  std::size_t count = 1;
  std::size_t step = 0;
  bool transposed = false;

  matrices t() const { return {data, columns, rows, stride, count, step, !transposed}; }
};

}  // namespace gpt
