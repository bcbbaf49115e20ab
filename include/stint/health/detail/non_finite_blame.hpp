#pragma once

#include <algorithm>
#include <functional>
#include <set>
#include <utility>
#include <vector>

#include <stint/elastic/control_group.hpp>

namespace stint::detail {

/// Whose fault it is that a step's gradient is not finite.
struct non_finite_blame {
  bool has_any_failed = false;  ///< If not, it has not recurred.
  bool is_any_alone = false;    ///< A rank has failed on data on which another has not.
  bool is_this_rank_alone = false;

  /// Collective. Each rank tries its own share and its neighbour's, so each share meets two ranks.
  static non_finite_blame find(control_group& ranks, position share,
                               const std::function<bool(position)>& is_finite) {
    const auto next_to = [&](int index, int by) {
      return (index + share.count + by) % share.count;
    };
    std::vector<std::pair<int, int>> mine;  // Who has failed, and at whose share.
    for (const int owner : {share.index, next_to(share.index, 1)}) {
      if (!is_finite({owner, share.count})) mine.emplace_back(share.index, owner);
    }
    std::set<std::pair<int, int>> failures;
    for (const auto& theirs : ranks.distinct("gradients that are not finite", mine)) {
      failures.insert(theirs.begin(), theirs.end());
    }
    const auto is_alone = [&](const std::pair<int, int>& failure) {
      const auto [who, owner] = failure;
      return !failures.contains({who == owner ? next_to(owner, -1) : owner, owner});
    };
    return {!failures.empty(), std::ranges::any_of(failures, is_alone),
            std::ranges::any_of(mine, is_alone)};
  }
};

}  // namespace stint::detail
