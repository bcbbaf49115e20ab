#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <list>
#include <vector>

#include <stint/checkpoint/detail/sharding/local_shards.hpp>

namespace stint::detail {

/// Divides the reading of a state, so that bytes which several ranks want are read by one.
///
/// The ranks that want the very same piece set form a ring. The set is divided into *bands*: whole
/// rows of a large piece, or a run of small pieces. Each band has a reader in the ring, and in
/// every round, those who have the band pass it to `fan_out - 1` more each.
class broadcast_load {
 public:
  static constexpr std::int64_t fan_out = 8;
  /// Neighbouring bands can share a stored chunk, so a band is many chunks long.
  static constexpr std::size_t usual_band_bytes = std::size_t{64} << 20U;

  struct handover {
    std::int64_t reach;  ///< How many ranks have the band before it: 1, then `fan_out`, and so on.
    int donor;
    std::size_t set;  ///< Among `bands`. The donor has one with the same id.
    std::size_t position;
  };

  /// `wanted` has this rank's sets, and `all` those of every rank.
  broadcast_load(const local_shards& wanted, const shard_map& all, int rank,
                 std::size_t band_bytes = usual_band_bytes)
      : rank_{rank}, band_bytes_{band_bytes} {
    for (const auto& set : wanted.sets) {
      std::vector<int> ring;
      all.for_each_piece(set.group, set.region, [&](const box& part, int holder) {
        if (part == set.region) ring.push_back(holder);
      });
      std::ranges::sort(ring);
      longest_ring = std::max(longest_ring, std::ssize(ring));
      if (ring.size() > 1) divide(set, ring);
      if (ring.size() == 1) to_read.insert(to_read.end(), set.blocks.begin(), set.blocks.end());
    }
  }

  std::vector<const block*> to_read;
  std::vector<local_set> bands;  ///< What this rank shares with others.
  std::vector<handover> handovers;
  std::int64_t longest_ring = 0;

 private:
  void divide(const local_set& set, const std::vector<int>& ring) {
    const auto bytes = set.blocks[0]->bytes();
    const auto rows = set.region.extents.empty() ? 1 : set.region.extents[0];
    const auto count = std::clamp<std::int64_t>(std::int64_t(bytes / band_bytes_), 1, rows);
    const auto size = std::ssize(ring);
    const auto me = std::ranges::lower_bound(ring, rank_) - ring.begin();
    const auto start = std::int64_t(set.id() >> 2U);
    for (std::int64_t number = 0; number < count; ++number) {
      bands.push_back(count == 1 ? set
                                 : rows_of(set, position{int(number), int(count)}.share_of(rows)));
      for (std::size_t i = 0; i < set.blocks.size(); ++i) {
        const auto turn = start + std::int64_t(i * bytes / band_bytes_) + number;
        const auto reader = turn % size;
        const auto distance = (me - reader + size) % size;
        if (distance == 0) {
          to_read.push_back(bands.back().blocks[i]);
          continue;
        }
        std::int64_t reach = 1;
        while (reach * fan_out <= distance) reach *= fan_out;
        const int donor = ring[std::size_t((reader + distance % reach) % size)];
        handovers.push_back({reach, donor, bands.size() - 1, i});
      }
    }
  }

  local_set rows_of(local_set set, flat_range rows) {
    const auto row_bytes = set.blocks[0]->bytes() / std::size_t(set.region.extents[0]);
    set.region.offsets[0] += rows.begin;
    set.region.extents[0] = rows.end - rows.begin;
    for (auto& each : set.blocks) {
      auto& band = cut_.emplace_back(*each);
      band.region = set.region;
      band.data += row_bytes * std::size_t(rows.begin);
      each = &band;
    }
    return set;
  }

  int rank_;
  std::size_t band_bytes_;
  std::list<block> cut_;
};

}  // namespace stint::detail
