#pragma once

#include <cstddef>
#include <numeric>
#include <vector>

namespace stint::detail::files {

/// Union-find over the numbers from 0.
class disjoint_sets {
 public:
  explicit disjoint_sets(std::size_t count = 0) : parents_(count) {
    std::iota(parents_.begin(), parents_.end(), std::size_t{0});
  }

  void add() { parents_.push_back(parents_.size()); }

  std::size_t find(std::size_t member) {
    while (parents_[member] != member) {
      parents_[member] = parents_[parents_[member]];
      member = parents_[member];
    }
    return member;
  }

  /// The set of `kept` keeps its representative.
  void unite(std::size_t kept, std::size_t other) { parents_[find(other)] = find(kept); }

 private:
  std::vector<std::size_t> parents_;
};

}  // namespace stint::detail::files
