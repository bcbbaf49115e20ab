#pragma once

#include <algorithm>
#include <utility>
#include <vector>

#include <stint/topology/detail/placement/compact_choice.hpp>
#include <stint/topology/detail/placement/mesh_fit.hpp>
#include <stint/topology/detail/placement/run_groups.hpp>

namespace stint::detail {

/// The lengths of the aligned runs of ranks that are to be kept together, each a multiple of the
/// last. Where two do not nest, the confined one comes first, then the mesh, then the overlays.
inline std::vector<int> run_lengths(const topology::request& wanted, int size) {
  std::vector<int> lengths{wanted.confined};
  for (const auto& axes : meshes_of(wanted)) {
    for (int at = count_of(axes) - 1, span = 1; at > 0; --at) {
      span *= axes[at].size == axis::elastic ? size / fixed_size(axes) : axes[at].size;
      const auto nests = [&](int other) {
        return span != other && (span % other == 0 || other % span == 0);
      };
      if (span > 1 && span < size && std::ranges::all_of(lengths, nests)) lengths.push_back(span);
    }
  }
  if (wanted.confined == 1) lengths.erase(lengths.begin());
  sort_stably(lengths);
  return lengths;
}

/// Makes a fresh placement from the inside out: slots join into the runs of the innermost axis, the
/// best of those into the runs of the next axis, and so on. Runs that are equally good all remain
/// candidates, so that the outer axes decide among them.
class run_builder {
 public:
  /// Returns the position of each rank.
  static std::vector<int> place(const slot_tree& tree, const topology::request& wanted, int size) {
    run_builder builder{tree, wanted, size};
    for (const int length : run_lengths(wanted, size)) builder.lengthen(length);
    return builder.join(builder.whole_world()).positions;
  }

 private:
  run_builder(const slot_tree& tree, const topology::request& wanted, int size)
      : tree_{tree},
        hop_costs_{tree.hop_costs()},
        size_{size},
        confined_{wanted.confined},
        spares_{wanted.spares} {
    runs_.reserve(tree.size());
    for (int each = 0; each < tree.size(); ++each) runs_.push_back({{each}, tree.host_at(each)});
  }

  void lengthen(int length) {
    const int members = length / length_;
    auto groups = run_grouping::of(tree_, runs_, members, length <= confined_);
    sort_by_first_run(groups);
    auto joined = join_each(groups);

    std::vector<run_group> kept;
    for (const int each :
         length < confined_ ? good_enough(joined) : cheapest(joined, size_ / length)) {
      kept.push_back(std::move(groups[each]));
    }
    if (length > confined_ && are_inside_domains()) {
      spare_spreading spreading{tree_, runs_, kept};
      for (auto& each : kept) {
        if (is_between_domains(each)) spreading.spread(each, members);
      }
    }
    sort_by_first_run(kept);
    runs_ = join_each(kept);
    length_ = length;
    // From here on the runs are equally good, or all needed.
    if (length >= confined_) {
      for (auto& each : runs_) each.cost = 0;
    }
  }

  static void sort_by_first_run(std::vector<run_group>& groups) {
    sort_stably(groups,
                [](const run_group& one, const run_group& other) { return one[0] < other[0]; });
  }

  run_group whole_world() const {
    const int count = size_ / length_;
    std::vector<int> homes(runs_.size());
    std::ranges::transform(runs_, homes.begin(), &slot_run::home);
    if (!are_inside_domains()) return compact_choice::of(tree_, homes, count);

    auto world =
        compact_choice::of(tree_, homes, std::min(count + spares_ / length_, count_of(homes)));
    spare_spreading{tree_, runs_, {world}}.spread(world, count);
    return world;
  }

  bool are_inside_domains() const {
    return std::ranges::all_of(runs_, [&](const slot_run& each) {
      return tree_.at(each.home).level <= slot_tree::domain_level;
    });
  }

  bool is_between_domains(const run_group& group) const {
    return tree_.domain_at(runs_[group.front()].positions[0]) !=
           tree_.domain_at(runs_[group.back()].positions[0]);
  }

  /// The hops within the members outweigh those between them.
  slot_run join(const run_group& group) const {
    slot_run joined{{}, runs_[group[0]].home};
    joined.positions.reserve(group.size() * runs_[group[0]].positions.size());
    const slot_run* last = nullptr;
    for (const int member : group) {
      const auto& each = runs_[member];
      joined.positions.insert(joined.positions.end(), each.positions.begin(), each.positions.end());
      joined.home = tree_.common_ancestor(joined.home, each.home);
      joined.cost += each.cost * count_of(group);
      if (last)
        joined.cost += hop_costs_[tree_.at(tree_.common_ancestor(last->home, each.home)).level];
      last = &each;
    }
    return joined;
  }

  std::vector<slot_run> join_each(const std::vector<run_group>& groups) const {
    std::vector<slot_run> joined;
    joined.reserve(groups.size());
    for (const auto& each : groups) joined.push_back(join(each));
    return joined;
  }

  static std::vector<double> sorted_costs(const std::vector<slot_run>& runs) {
    std::vector<double> costs(runs.size());
    std::ranges::transform(runs, costs.begin(), &slot_run::cost);
    sort_stably(costs);
    return costs;
  }

  /// Below the confined length: all up to the least cost at which the domains still hold the world.
  std::vector<int> good_enough(const std::vector<slot_run>& runs) const {
    auto limits = sorted_costs(runs);
    limits.erase(std::ranges::unique(limits).begin(), limits.end());
    std::vector<int> kept;
    for (const double limit : limits) {
      kept.clear();
      std::vector<int> slots(tree_.node_count());
      for (int each = 0; each < count_of(runs); ++each) {
        if (runs[each].cost > limit) continue;
        kept.push_back(each);
        slots[tree_.domain_at(runs[each].positions[0])] += count_of(runs[each].positions);
      }
      if (whole_runs(slots, confined_) >= size_) break;
    }
    return kept;
  }

  /// All of the least cost if there are `count` of them, and otherwise the best `count`.
  std::vector<int> cheapest(const std::vector<slot_run>& runs, int count) const {
    const double limit = sorted_costs(runs)[count - 1];
    std::vector<int> kept;
    std::vector<int> kept_homes;
    std::vector<int> tied;
    std::vector<int> tied_homes;
    for (int each = 0; each < count_of(runs); ++each) {
      if (runs[each].cost > limit) continue;
      const bool is_tied = runs[each].cost == limit;
      (is_tied ? tied : kept).push_back(each);
      (is_tied ? tied_homes : kept_homes).push_back(runs[each].home);
    }
    if (kept.empty()) return tied;
    const int missing = count - count_of(kept);
    for (const int each : compact_choice::of(tree_, tied_homes, missing, kept_homes)) {
      kept.push_back(tied[each]);
    }
    return kept;
  }

  const slot_tree& tree_;
  std::vector<double> hop_costs_;
  std::vector<slot_run> runs_;  ///< In the order of their first positions.
  int length_ = 1;
  int size_;
  int confined_;
  int spares_;
};

}  // namespace stint::detail
