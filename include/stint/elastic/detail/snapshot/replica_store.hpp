#pragma once

#include <algorithm>
#include <cstdint>
#include <map>
#include <span>
#include <utility>

#include <stint/elastic/detail/snapshot/shared_memory_pool.hpp>

namespace stint::detail {

/// The first slots of an area hold a process's own snapshots, and the rest its peers'.
inline constexpr std::int64_t own_slots = 3;

/// Keeps replicas of peers' snapshots in this process's area of the pool. One thread uses it.
class replica_store {
 public:
  explicit replica_store(const shared_memory_pool& pool) : pool_{&pool} {}

  /// Parts come in order. `secured` is the version that every rank has replicated.
  void put(slot_label label, version secured, std::uint64_t offset,
           std::span<const std::byte> part) {
    if (label.at < arriving_) throw regroup{"a newer snapshot has begun"};
    if (std::exchange(arriving_, label.at) != label.at) slots_.clear();
    if (offset == 0) slots_[label.rank] = free_slot(secured);
    label.slot = slots_.at(label.rank);
    if (offset == 0) pool_->keep_on_host(label.slot, label.image_bytes + label.manifest_bytes);
    pool_->write(label.slot, offset, part);
    if (offset + part.size() == label.image_bytes + label.manifest_bytes) pool_->complete(label);
  }

 private:
  std::int64_t free_slot(version secured) const {
    for (auto index = own_slots; index < shared_memory_pool::slots_per_area; ++index) {
      const auto slot = pool_->own_slot(index);
      const auto label = pool_->label_of(slot);
      const auto is_arriving = [&](const auto& each) { return each.second == slot; };
      if ((label && label->at == secured) || std::ranges::any_of(slots_, is_arriving)) continue;
      pool_->invalidate(slot);
      return slot;
    }
    throw error{"too many ranks keep their snapshots with one peer"};
  }

  const shared_memory_pool* pool_;
  version arriving_;
  std::map<int, std::int64_t> slots_;  ///< Of that version, by rank.
};

}  // namespace stint::detail
