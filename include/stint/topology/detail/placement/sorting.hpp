#pragma once

#include <algorithm>
#include <cstddef>
#include <functional>
#include <string_view>
#include <utility>
#include <vector>

#include <stint/core/detail/text.hpp>

// Sorting for placement. One sort serves every type, since each instantiation is slow to compile.
namespace stint::detail {

/// The numbers below `count`, in a stable order.
inline std::vector<int> sorted_indices(std::size_t count,
                                       const std::function<bool(int, int)>& before) {
  std::vector<int> order(count);
  for (int number = 0; int& each : order) each = number++;
  if (!std::ranges::is_sorted(order, std::cref(before))) {
    std::ranges::sort(order, [&](int one, int other) {
      return one < other ? !before(other, one) : one != other && before(one, other);
    });
  }
  return order;
}

template <class T, class Before = std::less<>>
void sort_stably(std::vector<T>& all, Before before = {}) {
  const auto order =
      sorted_indices(all.size(), [&](int one, int other) { return before(all[one], all[other]); });
  std::vector<T> sorted(all.size());
  for (std::size_t at = 0; at < order.size(); ++at) sorted[at] = std::move(all[order[at]]);
  all = std::move(sorted);
}

/// Orders names with runs of digits as numbers, so n2 comes before n10. Only equal names tie.
inline bool naturally_before(std::string_view left, std::string_view right) {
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
