#pragma once

#include <algorithm>
#include <cstdint>
#include <sstream>
#include <string>
#include <vector>

// Decides whether a generation's NCCL communicator can be shrunk or grown from the last one, its
// parent. `nccl_connector` gathers every rank's offer, so all ranks decide alike.
namespace stint::detail {

/// The parent that one rank has. Most ranks' offers are equal, so the exchange can merge them.
struct parent_offer {
  std::int64_t generation = 0;  ///< Of a healthy communicator, or 0 if it has none.
  int size = 0;
  int rank_shift = 0;  ///< The rank in the parent, less the new rank.
  bool can_grow = false;

  std::string text() const {
    return std::to_string(generation) + " " + std::to_string(size) + " " +
           std::to_string(rank_shift) + (can_grow ? " 1" : " 0");
  }

  static parent_offer from(const std::string& text) {
    parent_offer offer;
    std::istringstream{text} >> offer.generation >> offer.size >> offer.rank_shift >>
        offer.can_grow;
    return offer;
  }
};

struct resize_plan {
  enum class way : std::uint8_t { create, shrink, grow };

  way by = way::create;
  int parent_size = 0;
  std::vector<int> excluded{};  ///< The parent's ranks that a shrink leaves out.
};

/// NCCL chooses the ranks of a derived communicator: a shrink closes the gaps, and a grow appends.
/// So either will do only if that gives every member the rank that it has been assigned.
inline resize_plan plan_resize(const std::vector<parent_offer>& offers) {
  const auto& first = offers.front();
  const auto size = static_cast<int>(offers.size());
  if (first.generation == 0 || first.size == size) return {};

  resize_plan plan{size < first.size ? resize_plan::way::shrink : resize_plan::way::grow,
                   first.size};
  int next = 0;
  for (int rank = 0; rank < std::min(size, first.size); ++rank) {
    const auto& offer = offers[static_cast<std::size_t>(rank)];
    const int old_rank = rank + offer.rank_shift;
    if (offer.generation != first.generation || old_rank < next) return {};
    for (; next < old_rank; ++next) plan.excluded.push_back(next);
    ++next;
  }
  for (; next < first.size; ++next) plan.excluded.push_back(next);
  if (plan.by == resize_plan::way::grow && !std::ranges::all_of(offers, &parent_offer::can_grow)) {
    return {};
  }
  return plan;
}

}  // namespace stint::detail
