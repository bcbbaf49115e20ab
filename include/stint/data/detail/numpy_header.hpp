#pragma once

#include <fmt/core.h>

#include <cstdint>
#include <string_view>

#include <stint/core/detail/text.hpp>
#include <stint/core/error.hpp>
#include <stint/store/detail/bytes.hpp>
#include <stint/store/store.hpp>

namespace stint::detail {

/// What `numpy.save` writes before an array: a magic number, a version, a length, and a Python
/// dictionary such as `{'descr': '<u2', 'fortran_order': False, 'shape': (1000,), }`.
struct numpy_header {
  static constexpr std::string_view magic = "\x93NUMPY";

  std::uint64_t bytes = 0;
  std::size_t element_bytes = 0;

  /// It throws `config_error` unless a file of that size is a whole array of integers in rows, with
  /// a text that is meant to follow the file's name.
  static numpy_header read(std::string_view head, std::uint64_t size) {
    const field length{8, head.size() > 6 && head[6] == 1 ? 2U : 4U};
    const auto end =
        head.size() < length.end() ? npos : length.end() + length.number_in(bytes_of(head));
    if (end > head.size()) throw config_error{"has a NumPy header that is cut short or too long"};
    const auto between = [&](std::string_view key, char opening, char closing) {
      auto rest = head.substr(0, end);
      rest.remove_prefix(std::min(rest.find(key), rest.size()));
      take_until(rest, ':');
      take_until(rest, opening);
      return take_until(rest, closing);
    };

    const auto type = between("'descr'", '\'', '\'');
    if (type.size() != 3 || !contains("<|", type.substr(0, 1)) ||
        !contains("ui", type.substr(1, 1)) || !contains("1248", type.substr(2))) {
      throw config_error{"is a NumPy array of " + quote(type) + ", not of little-endian integers"};
    }
    const numpy_header found{end, static_cast<std::size_t>(type[2] - '0')};
    std::uint64_t expected = found.element_bytes;
    int long_axes = 0;
    for (const auto& each : separated_by(',', between("'shape'", '(', ')'))) {
      const auto extent = each.empty() ? 1 : leading_integer<std::uint64_t>(each);
      long_axes += extent > 1 ? 1 : 0;
      if (__builtin_mul_overflow(expected, extent, &expected)) expected = size;
    }
    if (long_axes > 1 && between("'fortran_order'", ' ', ',') != "False")
      throw config_error{"is a NumPy array in Fortran's order; save it in C's"};
    if (size - end != expected) {
      throw config_error{fmt::format("has {} bytes after its NumPy header, which announces {}",
                                     size - end, expected)};
    }
    return found;
  }
};

}  // namespace stint::detail
