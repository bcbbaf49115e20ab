#pragma once

#include <xxhash.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include <stint/core/mesh.hpp>
#include <stint/elastic/detail/recovery/shard_metadata.hpp>

namespace stint::detail {

/// Divides the reading of a checkpoint, so that bytes which several ranks want are read by one.
///
/// Blocks are cut into *bands* of whole rows. Each band's holders stand in a ring that starts at
/// its reader. In every round, those who have the band pass it to `fan_out - 1` more each.
class broadcast_load {
 public:
  static constexpr std::int64_t fan_out = 8;
  /// Neighbouring bands can share a stored chunk, so a band is many chunks long.
  static constexpr std::size_t usual_band_bytes = std::size_t{64} << 20U;

  struct handover {
    const block* band;
    int donor;
    std::size_t index;  ///< Among the donor's bands.
  };

  broadcast_load(const std::vector<block>& blocks, const std::vector<shard_metadata>& all_metadata,
                 int rank, std::size_t band_bytes = usual_band_bytes)
      : band_bytes_{band_bytes} {
    const auto holders = holders_of(blocks, all_metadata);
    for (std::size_t i = 0; i < blocks.size(); ++i) cut(blocks[i], holders[i], rank);
  }

  const std::vector<block>& bands() const { return bands_; }

  std::vector<const block*> to_read() const {
    std::vector<const block*> mine;
    for (std::size_t i = 0; i < bands_.size(); ++i) {
      if (routes_[i].reach == 0) mine.push_back(&bands_[i]);
    }
    return mine;
  }

  /// For the round before which `reach` ranks have each band: 1, then `fan_out`, and so on.
  std::vector<handover> to_fetch(std::int64_t reach) const {
    std::vector<handover> due;
    for (std::size_t i = 0; i < bands_.size(); ++i) {
      const auto& way = routes_[i];
      if (way.reach == reach) due.push_back({&bands_[i], way.donor, way.index});
    }
    return due;
  }

 private:
  struct holder {
    int rank;
    std::size_t first_band;
  };

  struct route {
    std::int64_t reach = 0;  ///< 0 for a band that this rank reads.
    int donor = 0;
    std::size_t index = 0;
  };

  static std::int64_t rows_of(const piece& part) {
    return part.region.extents.empty() ? 1 : part.region.extents[0];
  }

  std::int64_t count_bands(const piece& part) const {
    if (part.bytes() == 0) return 0;
    return std::clamp<std::int64_t>(std::int64_t(part.bytes() / band_bytes_), 1, rows_of(part));
  }

  /// For each block, the ranks that have the very same piece, in an order that they all find.
  std::vector<std::vector<holder>> holders_of(
      const std::vector<block>& blocks, const std::vector<shard_metadata>& all_metadata) const {
    std::multimap<std::string, std::size_t> by_name;
    for (std::size_t i = 0; i < blocks.size(); ++i) by_name.emplace(blocks[i].name, i);
    std::vector<std::vector<holder>> holders(blocks.size());
    for (const auto& owner : all_metadata) {
      std::size_t first_band = 0;
      for (const auto& entry : owner.entries) {
        for (auto [at, end] = by_name.equal_range(entry.name); at != end; ++at) {
          const auto& mine = blocks[at->second];
          if (mine.type != entry.type || mine.region != entry.region) continue;
          for (const int rank : owner.ranks) holders[at->second].push_back({rank, first_band});
        }
        first_band += static_cast<std::size_t>(count_bands(entry));
      }
    }
    return holders;
  }

  void cut(const block& whole, const std::vector<holder>& ring, int rank) {
    const auto size = std::ssize(ring);
    const auto me = std::ranges::find(ring, rank, &holder::rank) - ring.begin();
    const auto start = std::int64_t(XXH3_64bits(whole.name.data(), whole.name.size()) >> 2U);
    const auto rows = rows_of(whole);
    const auto count = count_bands(whole);
    for (std::int64_t number = 0; number < count; ++number) {
      const auto [begin, end] = position{int(number), int(count)}.share_of(rows);
      auto& band = bands_.emplace_back(whole);
      if (count > 1) {
        band.data += whole.bytes() / std::size_t(rows) * std::size_t(begin);
        band.region.offsets[0] += begin;
        band.region.extents[0] = end - begin;
      }
      const auto reader = (start + number) % size;
      const auto distance = (me - reader + size) % size;
      auto& way = routes_.emplace_back();
      if (distance == 0) continue;
      for (way.reach = 1; way.reach * fan_out <= distance;) way.reach *= fan_out;
      const auto& donor = ring[std::size_t((reader + distance % way.reach) % size)];
      way.donor = donor.rank;
      way.index = donor.first_band + std::size_t(number);
    }
  }

  std::size_t band_bytes_;
  std::vector<block> bands_;
  std::vector<route> routes_;
};

}  // namespace stint::detail
