#pragma once

#include <algorithm>
#include <cstddef>
#include <functional>
#include <map>
#include <string>
#include <string_view>
#include <tuple>
#include <unordered_map>
#include <utility>
#include <vector>

#include <stint/checkpoint/detail/load/source.hpp>

namespace stint::detail {

/// Finds a restore's sources in a `shard_map`. It evaluates the rules once for each group and
/// wanted box, and only near that box. The map must outlive it, and it the plan.
class shard_locator {
 public:
  /// Sets the `holder` and the `reader` of a set, given the ranks that have it in rising order.
  using chooser = std::function<void(source_set&, const std::vector<int>& holders)>;

  shard_locator(const shard_map& map, chooser choose) : map_{&map}, choose_{std::move(choose)} {
    std::size_t names = 0;
    for (const auto& [id, group] : map.groups) names += group.names.size();
    by_name_.reserve(names);
    groups_.reserve(map.groups.size());
    for (const auto& [id, group] : map.groups) {
      auto* known = &groups_.emplace_back(searched_group{{&group}});
      for (std::size_t i = 0; i < group.names.size(); ++i)
        by_name_.emplace(group.names[i], std::pair{known, i});
    }
  }

  shard_locator(const shard_locator&) = delete;
  shard_locator& operator=(const shard_locator&) = delete;
  ~shard_locator() = default;

  /// The lowest holder comes first.
  void find(const std::string& name, const piece& wanted, std::vector<source>& found) {
    const auto before = std::ssize(found);
    for (auto [each, end] = by_name_.equal_range(name); each != end; ++each) {
      const auto [known, position] = each->second;
      if (known->nothing.group->shape != wanted.shape) {
        found.push_back({&known->nothing, position});
        continue;
      }
      for (const auto& set : sets_in(*known, wanted.region)) found.push_back({&set, position});
    }
    std::ranges::sort(found.begin() + before, found.end(), {},
                      [](const source& each) { return each.set->holder; });
  }

  source_finder finder() { return std::bind_front(&shard_locator::find, this); }

 private:
  struct box_order {
    bool operator()(const box& a, const box& b) const {
      return std::tie(a.offsets, a.extents) < std::tie(b.offsets, b.extents);
    }
  };

  struct searched_group {
    source_set nothing;  ///< For a tensor of another shape, which the plan then refuses.
    std::map<box, std::vector<source_set>, box_order> by_wanted{};
  };

  const std::vector<source_set>& sets_in(searched_group& known, const box& wanted) {
    const auto [entry, is_new] = known.by_wanted.try_emplace(wanted);
    if (!is_new || volume(wanted.extents) == 0) return entry->second;
    const auto* group = known.nothing.group;
    std::map<box, std::vector<int>, box_order> holders;
    map_->for_each_piece(group->id, wanted,
                         [&](const box& part, int rank) { holders[part].push_back(rank); });
    for (auto& [part, ranks] : holders) {
      std::ranges::sort(ranks);
      const source_set set{group, part, piece_set{group->id, part}.id()};
      choose_(entry->second.emplace_back(set), ranks);
    }
    return entry->second;
  }

  const shard_map* map_;
  chooser choose_;
  std::vector<searched_group> groups_;
  /// With the tensor's position. Ranks that group their tensors differently give a name several.
  std::unordered_multimap<std::string_view, std::pair<searched_group*, std::size_t>> by_name_;
};

}  // namespace stint::detail
