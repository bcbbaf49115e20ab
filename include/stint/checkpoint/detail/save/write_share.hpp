#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <list>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <stint/core/detail/block.hpp>
#include <stint/core/mesh.hpp>

// Divides a state among the ranks that save it.
namespace stint::detail {

/// The rows of `whole` that begin within the bytes `share`, counted from the block's start.
inline std::optional<block> rows_within(block whole, flat_range share) {
  auto& [offsets, extents] = whole.region;
  const auto outer = static_cast<std::size_t>(
      std::ranges::find_if(extents, [](auto extent) { return extent > 1; }) - extents.begin());
  const auto rows = outer < extents.size() ? extents[outer] : 1;
  const auto row_bytes = static_cast<std::int64_t>(whole.bytes()) / rows;
  const auto first_row_from = [&](std::int64_t byte) {
    return std::clamp<std::int64_t>((byte + row_bytes - 1) / row_bytes, 0, rows);
  };
  const auto begin = first_row_from(share.begin);
  const auto end = first_row_from(share.end);
  if (begin == end) return std::nullopt;
  if (outer < extents.size()) {
    offsets[outer] += begin;
    extents[outer] = end - begin;
  }
  whole.data += begin * row_bytes;
  return whole;
}

/// This rank's position among the `writers` that hold the same blocks.
inline position place_among(const std::vector<int>& writers, const mesh& ranks,
                            const std::vector<std::string>& axes) {
  position place{0, 0};
  for (const int other : writers) {
    if (!ranks.shares_coordinates(other, axes)) continue;
    if (other == ranks.rank()) place.index = place.count;
    ++place.count;
  }
  return place;
}

/// What this rank writes. Ranks that hold the same blocks divide the bytes evenly among them,
/// without talking: each works out the same cuts from the mesh.
class write_share {
 public:
  /// No `writers` means all. The blocks must outlive the share.
  write_share(const std::vector<block>& blocks, const mesh& ranks,
              const std::vector<int>& writers) {
    std::map<std::vector<std::string>, std::vector<const block*>> by_holders;
    for (const auto& each : blocks) by_holders[each.split_over].push_back(&each);
    for (auto& [axes, held] : by_holders) {
      take(held, writers.empty() ? ranks.across_others(axes) : place_among(writers, ranks, axes));
    }
  }

  write_share(const write_share&) = delete;
  write_share& operator=(const write_share&) = delete;
  ~write_share() = default;

  const std::vector<const block*>& blocks() const { return mine_; }

 private:
  void take(std::vector<const block*>& held, position holder) {
    // Holders may have added their tensors in different orders.
    const auto by_name = [](const block* each) {
      return std::pair{std::string_view{each->name}, each};
    };
    if (holder.count > 1) std::ranges::sort(held, {}, by_name);
    std::size_t total = 0;
    for (const auto* each : held) total += each->bytes();
    auto share = holder.share_of(static_cast<std::int64_t>(total));
    for (const auto* each : held) {
      const auto bytes = static_cast<std::int64_t>(each->bytes());
      if (bytes == 0) {
        if (volume(each->shape) == 0 && holder.index == 0) mine_.push_back(each);
      } else if (share.begin <= 0 && bytes <= share.end) {
        mine_.push_back(each);
      } else if (share.begin < bytes && share.end > 0) {
        if (auto rows = rows_within(*each, share)) mine_.push_back(&cut_.emplace_back(*rows));
      }
      share = {share.begin - bytes, share.end - bytes};
    }
  }

  std::vector<const block*> mine_;
  std::list<block> cut_;
};

}  // namespace stint::detail
