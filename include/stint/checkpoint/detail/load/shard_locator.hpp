#pragma once

#include <algorithm>
#include <bit>
#include <cstddef>
#include <functional>
#include <map>
#include <string>
#include <tuple>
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

  shard_locator(const shard_map& map, chooser choose) : map_{&map}, choose_{std::move(choose)} {}

  shard_locator(const shard_locator&) = delete;
  shard_locator& operator=(const shard_locator&) = delete;
  ~shard_locator() = default;

  /// The lowest holder comes first.
  void find(const std::string& name, const piece& wanted, std::vector<source>& found) {
    if (by_name_.empty()) index_names();
    const auto before = std::ssize(found);
    for (auto slot = slot_of(name); by_name_[slot].first != nullptr; slot = slot_after(slot)) {
      const auto [known, position] = by_name_[slot];
      if (known->nothing.group->names()[position] != name) continue;
      if (known->nothing.group->shape != wanted.shape) {
        found.push_back({&known->nothing, position});
        continue;
      }
      for (const auto* set : sets_in(*known, wanted.region)) found.push_back({set, position});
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
    std::map<box, source_set, box_order> sets{};
    std::map<box, std::vector<const source_set*>, box_order> by_wanted{};
  };

  std::size_t slot_of(const std::string& name) const {
    return hash_of(std::as_bytes(std::span{name})) & (by_name_.size() - 1);
  }

  std::size_t slot_after(std::size_t slot) const { return (slot + 1) & (by_name_.size() - 1); }

  void index_names() {
    std::size_t names = 0;
    for (const auto& [id, group] : map_->groups) names += group.names().size();
    by_name_.resize(std::bit_ceil(2 * names + 1));
    groups_.reserve(map_->groups.size());
    for (const auto& [id, group] : map_->groups) {
      auto* known = &groups_.emplace_back(searched_group{{&group}});
      for (std::size_t position = 0; const auto& name : group.names()) {
        auto slot = slot_of(name);
        while (by_name_[slot].first != nullptr) slot = slot_after(slot);
        by_name_[slot] = {known, position++};
      }
    }
  }

  const std::vector<const source_set*>& sets_in(searched_group& known, const box& wanted) {
    const auto [entry, is_new] = known.by_wanted.try_emplace(wanted);
    if (!is_new || volume(wanted.extents) == 0) return entry->second;
    const auto* group = known.nothing.group;
    std::map<box, std::vector<int>, box_order> holders;
    map_->for_each_piece(group->id, wanted,
                         [&](const box& part, int rank) { holders[part].push_back(rank); });
    for (auto& [part, ranks] : holders) {
      const source_set found{group, part, piece_set{group->id, part}.id()};
      const auto [set, is_first] = known.sets.emplace(part, found);
      std::ranges::sort(ranks);
      if (is_first) choose_(set->second, ranks);
      entry->second.push_back(&set->second);
    }
    return entry->second;
  }

  const shard_map* map_;
  chooser choose_;
  std::vector<searched_group> groups_;
  /// Each name's groups, and its position in each. Ranks that group their tensors differently give
  /// a name several. It is an open-addressed table, since a node for each name would cost more than
  /// copying a small tensor.
  std::vector<std::pair<searched_group*, std::size_t>> by_name_;
};

}  // namespace stint::detail
