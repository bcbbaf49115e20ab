#pragma once

#include <algorithm>
#include <iterator>
#include <vector>

namespace stint::detail {

/// Whole numbers, as the edges of rising half-open ranges: begin, end, begin, end.
struct range_set {
  std::vector<int> edges{};

  static range_set of(int number) { return {{number, number + 1}}; }

  /// The edges of the union of two sets that have no number in common.
  static std::vector<int> merged(const std::vector<int>& a, const std::vector<int>& b) {
    std::vector<int> all;  // Where two ranges touch, the shared edge cancels out.
    std::ranges::set_symmetric_difference(a, b, std::back_inserter(all));
    return all;
  }

  void merge(const range_set& other) { edges = merged(edges, other.edges); }
};

}  // namespace stint::detail
