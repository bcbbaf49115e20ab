#pragma once

#include <algorithm>
#include <cstddef>
#include <string_view>

namespace stint::detail {

/// Runs of digits count as numbers, so n2 comes before n10. Only equal names tie.
inline bool naturally_before(std::string_view left, std::string_view right) {
  const auto is_digit = [](char each) { return each >= '0' && each <= '9'; };
  const auto take_number = [&](std::string_view text, std::size_t& at) {
    while (at < text.size() && text[at] == '0') ++at;
    const auto start = at;
    while (at < text.size() && is_digit(text[at])) ++at;
    return text.substr(start, at - start);
  };
  std::size_t i = 0;
  std::size_t j = 0;
  while (i < left.size() && j < right.size()) {
    if (is_digit(left[i]) && is_digit(right[j])) {
      const auto one = take_number(left, i);
      const auto other = take_number(right, j);
      if (one != other) return one.size() != other.size() ? one.size() < other.size() : one < other;
    } else if (left[i++] != right[j++]) {
      return static_cast<unsigned char>(left[i - 1]) < static_cast<unsigned char>(right[j - 1]);
    }
  }
  if (i < left.size() || j < right.size()) return j < right.size();
  return left < right;
}

}  // namespace stint::detail
