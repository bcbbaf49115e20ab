#pragma once

#include <algorithm>
#include <cstddef>
#include <functional>
#include <utility>
#include <vector>

// One sort serves every type and order here, since each instantiation is slow to compile.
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

}  // namespace stint::detail
