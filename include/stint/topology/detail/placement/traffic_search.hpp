#pragma once

#include <algorithm>
#include <numeric>
#include <vector>

#include <stint/topology/detail/placement/hop_table.hpp>

// The search for a small job's least traffic, and the lower bound that prunes it.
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

/// Finds the least traffic for a small job, by branch and bound over the host of each rank. It
/// settles one axis after another, innermost first, and holds the settled axes at their least
/// traffic. Of assignments that a symmetry makes equal, it tries only the first.
class traffic_search {
 public:
  using by_host = hop_table::by_host;
  static constexpr int most_ranks = 16;

  /// `quotas` has the most ranks of each domain.
  traffic_search(const hop_table& table, const std::vector<ring_set>& axes, int confined,
                 const by_host& quotas)
      : table_{table}, axes_{axes}, bound_{table}, quotas_{quotas}, confined_{confined} {
    for (int host = 0; host < table.size(); ++host) {
      free_[host] = std::min(table.at(host).size, quotas[table.at(host).domain]);
      equivalent_[host] = host - 1;
      while (equivalent_[host] >= 0 && !are_alike(host, equivalent_[host])) --equivalent_[host];
    }
  }

  /// Takes each rank's host, and changes them only for less traffic.
  std::vector<int> improve(const std::vector<int>& hosts) {
    best_ = hosts_ = hosts;
    for (axis_ = 0; axis_ < count_of(axes_); ++axis_) {
      hop_counts hops = 0;
      for (int rank = 0; rank < count_of(best_); ++rank)
        hops += table_.hop(best_[rank], best_[axes_[axis_].next(rank)]);
      least_.push_back(hops);
      find_symmetries();
      extend(0);
    }
    return best_;
  }

 private:
  /// The search is bounded in steps, not in time, so every machine finds the same.
  static constexpr int budget = 100'000;

  bool are_alike(int one, int other) const {
    for (int host = 0; host < table_.size(); ++host) {
      const auto level_to = [&](int peer) { return table_.level(host, peer); };
      if (host != one && host != other && level_to(one) != level_to(other)) return false;
    }
    return free_[one] == free_[other] &&
           quotas_[table_.at(one).domain] == quotas_[table_.at(other).domain];
  }

  void find_symmetries() {
    int span = 1;
    bool nests = true;
    bool aligns = false;
    block_ = confined_;
    for (int each = 0; each <= axis_; ++each) {
      nests &= axes_[each].stride == span;
      aligns |= confined_ == span;
      span = axes_[each].span();
      block_ = std::lcm(block_, span);
    }
    is_torus_ = nests && (aligns || confined_ % span == 0);
  }

  /// The first host that `rank` may have.
  int first_choice(int rank) const {
    const int offset = rank % block_;
    if (offset == 0) return rank == 0 ? 0 : hosts_[rank - block_];
    if (!is_torus_) return 0;
    for (int each = 0; each <= axis_; ++each) {
      const auto& [name, size, stride] = axes_[each];
      if (size > 2 && offset == (size - 1) * stride) return hosts_[rank - offset + stride];
    }
    return hosts_[rank - offset];
  }

  bool admits(int rank, int host) const {
    const int domain = table_.at(host).domain;
    if (free_[host] == 0 || (equivalent_[host] >= 0 && used_[equivalent_[host]] == 0)) return false;
    if (rank % confined_ == 0) return quotas_[domain] >= confined_;
    return domain == table_.at(hosts_[rank - 1]).domain;
  }

  /// The least that an axis can come to, once the ranks below `placed` have their hosts.
  hop_counts least_hops(const ring_set& rings, int placed, const by_host& free) {
    hop_counts hops = 0;
    int unopened = count_of(hosts_) / rings.size;
    open_.clear();
    for (int base = 0; base < placed; base += rings.span()) {
      for (int first = base; first < std::min(placed, base + rings.stride); ++first, --unopened) {
        int last = first;
        int missing = rings.size - 1;
        for (; missing > 0 && last + rings.stride < placed; last += rings.stride, --missing)
          hops += table_.hop(hosts_[last], hosts_[last + rings.stride]);
        if (missing == 0)
          hops += table_.hop(hosts_[last], hosts_[first]);
        else
          open_.push_back({hosts_[first], hosts_[last], missing});
      }
    }
    return hops + bound_.of(open_, unopened, rings.size, free);
  }

  bool can_improve(int placed) {
    by_host free = free_;
    if (is_torus_ && placed > 0) {
      const int block_start = (placed - 1) / block_ * block_;
      std::fill_n(free.begin(), hosts_[block_start], 0);
    }
    if (std::accumulate(free.begin(), free.end(), placed) < count_of(hosts_)) return false;

    // A settled axis cannot do better, so it may exceed its count at no level.
    constexpr hop_counts borrows = 0x8080'8080'8080'8080;
    for (int each = 0; each < axis_; ++each) {
      const auto slack = (least_[each] | borrows) - least_hops(axes_[each], placed, free);
      if ((slack & borrows) != borrows) return false;
    }
    return least_hops(axes_[axis_], placed, free) < least_[axis_];
  }

  void extend(int rank) {
    if (steps_left_ == 0) return;
    --steps_left_;
    if (!can_improve(rank)) return;
    if (rank == count_of(hosts_)) {
      least_[axis_] = least_hops(axes_[axis_], rank, free_);
      best_ = hosts_;
      return;
    }
    for (int host = first_choice(rank); host < table_.size(); ++host) {
      if (!admits(rank, host)) continue;
      hosts_[rank] = host;
      take(host, 1);
      extend(rank + 1);
      take(host, -1);
    }
  }

  void take(int host, int slots) {
    free_[host] -= slots;
    used_[host] += slots;
    quotas_[table_.at(host).domain] -= slots;
  }

  const hop_table& table_;
  const std::vector<ring_set>& axes_;
  hop_bound bound_;
  by_host quotas_;
  by_host free_{};
  by_host used_{};
  by_host equivalent_{};  ///< The last earlier host that nothing tells apart from it, or -1.
  std::vector<int> hosts_;
  std::vector<int> best_;
  std::vector<hop_counts> least_;  ///< Of `best_`, by axis.
  std::vector<hop_bound::open_ring> open_;
  int confined_;
  int axis_ = 0;
  int block_ = 1;          ///< Aligned blocks of so many ranks can be swapped.
  bool is_torus_ = false;  ///< A block can also be turned and mirrored along each axis.
  int steps_left_ = budget;
};

}  // namespace stint::detail
