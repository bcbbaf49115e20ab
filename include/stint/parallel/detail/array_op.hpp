#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include <stint/comm/fixed_point.hpp>
#include <stint/core/view.hpp>

// The few passes over memory that the parallel components make themselves, on any device.
namespace stint::detail {

/// One pass from `from` to `to`, both in the device's memory.
struct array_op {
  enum class kind : std::uint8_t {
    convert,     ///< Sets each element of `to`. The types are fp32, bf16 or fp16.
    add,         ///< The same, but adds to each element. Both may also be fp64, or 64-bit integers.
    clear,       ///< Sets the bytes of `to` to zero.
    copy_rows,   ///< Row `from_rows[i]` goes to row `to_rows[i]`. Null stands for `i`.
    add_squares  ///< Adds the squares of fp32 elements to the `square_bins` in `to`.
  };

  kind what = kind::convert;
  const_view from{};
  view to{};
  /// Lets `convert` and `add` go from fp32 to 64-bit integers, and `convert` back.
  std::optional<fixed_point> format{};
  std::size_t rows = 0;
  std::size_t row_bytes = 0;
  const std::int32_t* from_rows = nullptr;
  const std::int32_t* to_rows = nullptr;
};

}  // namespace stint::detail
