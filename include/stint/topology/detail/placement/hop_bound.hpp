#pragma once

#include <algorithm>
#include <vector>

#include <stint/topology/detail/placement/hop_table.hpp>

namespace stint::detail {

/// The lower bound of `traffic_search`: the fewest hops that unfinished rings must still make. A
/// *component* of a level is a set of hosts that lower hops connect. A ring that visits k > 1
/// components makes at least k hops at that level or higher.
class hop_bound {
 public:
  using by_host = hop_table::by_host;

  explicit hop_bound(const hop_table& table) : hosts_{table.size()} {
    for (int level = slot_tree::domain_level; level <= hop_table::most_levels; ++level) {
      if (!table.occurs(level)) continue;
      by_host components{};
      for (int one = 0; one < hosts_; ++one) {
        components[one] = one;
        for (int other = 0; other < one; ++other) {
          if (table.level(one, other) < level)
            std::ranges::replace(components, int{components[one]}, int{components[other]});
        }
      }
      layers_.push_back({hop_table::unit(level), components});
    }
  }

  /// A ring with some of its ranks placed, by their hosts.
  struct open_ring {
    int first;
    int last;
    int missing;
  };

  /// `open` is ordered by the ranks missing. `unopened` more rings have `size` ranks each.
  hop_counts of(const std::vector<open_ring>& open, int unopened, int size,
                const by_host& free) const {
    hop_counts least = 0;
    for (const auto& [unit, components] : layers_) {
      by_host room{};
      for (int host = 0; host < hosts_; ++host) room[components[host]] += free[host];
      by_host unclaimed = room;
      int hops = 0;
      for (const auto& [first, last, missing] : open) {
        const int from = components[last];
        const int to = components[first];
        if (from == to && unclaimed[from] >= missing) {
          unclaimed[from] -= missing;
          continue;
        }
        by_host others = room;
        others[from] = others[to] = 0;
        const int detours =
            components_for(missing - room[from] - (from == to ? 0 : room[to]), others);
        hops += std::max(from == to ? 2 : 1, 1 + detours);
      }
      int broken = unopened;
      for (int each = 0; each < hosts_ && broken > 0; ++each) {
        if (unclaimed[each] >= size) broken -= unclaimed[each] / size;
      }
      if (broken > 0) hops += broken * std::max(2, components_for(size, room));
      least += unit * static_cast<hop_counts>(hops);
    }
    return least;
  }

 private:
  struct layer {
    hop_counts unit;
    by_host components;
  };

  /// How many components it takes to hold `ranks`. Uses up `room`.
  int components_for(int ranks, by_host& room) const {
    int count = 0;
    for (; ranks > 0; ++count) {
      int& largest = *std::max_element(room.begin(), room.begin() + hosts_);
      ranks -= std::max(largest, 1);
      largest = 0;
    }
    return count;
  }

  std::vector<layer> layers_;
  int hosts_;
};

}  // namespace stint::detail
