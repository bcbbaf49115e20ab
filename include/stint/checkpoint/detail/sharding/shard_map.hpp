#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <iterator>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include <stint/core/detail/block.hpp>
#include <stint/core/detail/hash.hpp>
#include <stint/core/detail/range_set.hpp>

// Says which rank has which part of which tensor, in a size that does not grow with the ranks.
//
// Tensors that a rank holds the same part of form a *group*, whose names are listed once. A *rule*
// gives that part as a function of the rank's index along a mesh axis. Each rank describes itself
// alone, and ranks that divide a tensor evenly arrive at the same rule, which a merge keeps once.
// Where the division is irregular each rank has a rule of its own, and the rules are a list.
namespace stint::detail {

inline std::uint64_t hash_with(std::uint64_t seed, std::span<const std::byte> bytes) {
  return XXH3_64bits_withSeed(bytes.data(), bytes.size(), seed);
}

inline std::uint64_t hash_with(std::uint64_t seed, const box& part) {
  return hash_with(hash_with(seed, std::as_bytes(std::span{part.offsets})),
                   std::as_bytes(std::span{part.extents}));
}

/// Tensors of one dtype and global shape. Copies share the names.
struct tensor_group {
  using name_list = std::vector<std::string>;

  dtype type = dtype::u8;
  dims shape{};
  std::shared_ptr<name_list> list = std::make_shared<name_list>();
  std::uint64_t id = 0;  ///< A hash of the rest, of the 53 bits that any JSON parser keeps.

  static tensor_group of(dtype type, const dims& shape, name_list names) {
    auto id = hash_with(static_cast<std::uint64_t>(type), std::as_bytes(std::span{shape}));
    for (const auto& each : names) id = hash_with(id, std::as_bytes(std::span{each}));
    return {type, shape, std::make_shared<name_list>(std::move(names)), id >> 11U};
  }

  const name_list& names() const { return *list; }

  std::size_t bytes_of(const box& part) const {
    return static_cast<std::size_t>(volume(part.extents)) * size_of(type);
  }
};

/// The same box of each tensor of a group. A piece is addressed by the id of its set, and by its
/// tensor's position in the group.
struct piece_set {
  std::uint64_t group = 0;
  box region{};

  std::uint64_t id() const { return hash_with(group, region); }
};

/// A mesh axis as arithmetic on ranks.
///
/// A rank's *place* is its number if the ranks are counted along this axis first. Ranks that follow
/// one rule have consecutive places, even if the axis is not the innermost.
struct strided_axis {
  int stride = 1;
  int size = 1;

  auto operator<=>(const strided_axis&) const = default;

  int index_of(int rank) const { return rank / stride % size; }

  int place_of(int rank) const {
    return (rank / stride / size * stride + rank % stride) * size + index_of(rank);
  }

  int rank_at(int place) const {
    const int line = place / size;
    return (line / stride * size + place % size) * stride + line % stride;
  }

  /// Calls `visit(index, rank)` for those of the places whose index is in `wanted`.
  template <class Visit>
  void for_each(const range_set& places, flat_range wanted, Visit visit) const {
    wanted = {std::max<std::int64_t>(wanted.begin, 0), std::min<std::int64_t>(wanted.end, size)};
    for (std::size_t i = 0; i + 1 < places.edges.size() && wanted.begin < wanted.end; i += 2) {
      const std::int64_t begin = places.edges[i];
      const std::int64_t end = places.edges[i + 1];
      for (auto line = begin - begin % size; line < end; line += size) {
        const auto last = std::min(end, line + wanted.end);
        for (auto at = std::max(begin, line + wanted.begin); at < last; ++at) {
          visit(static_cast<int>(at - line), rank_at(static_cast<int>(at)));
        }
      }
    }
  }
};

/// Which part of a group's tensors a rank has. The members give the part at index 0 of the axis,
/// which may lie outside the tensor. With each index, the part moves on by its own length.
struct shard_rule {
  std::uint64_t group = 0;
  dims offsets{};
  dims extents{};
  strided_axis axis{};
  std::size_t dimension = 0;  ///< The one along which the box moves.
  /// The begin and the end of a flat range within the box. If there is one, it moves instead.
  dims slice{};

  auto operator<=>(const shard_rule&) const = default;

  /// Where the part begins at index 0, and how far it moves with each index.
  std::int64_t origin() const { return slice.empty() ? offsets[dimension] : slice[0]; }
  std::int64_t length() const { return slice.empty() ? extents[dimension] : slice[1] - slice[0]; }

  shard_rule moved_by(std::int64_t indexes) const {
    auto moved = *this;
    if (indexes == 0) return moved;
    if (slice.empty()) moved.offsets[dimension] += indexes * length();
    for (auto& edge : moved.slice) edge += indexes * length();
    return moved;
  }

  std::vector<box> boxes_at(int index) const {
    const auto here = moved_by(index);
    box whole{here.offsets, here.extents};
    if (slice.empty()) return {std::move(whole)};
    return boxes_within(whole, {here.slice[0], here.slice[1]});
  }

  /// The indexes whose parts can overlap `wanted`.
  flat_range indexes_near(const box& wanted) const {
    if (axis.size == 1) return {0, 1};
    flat_range covered{wanted.offsets[dimension],
                       wanted.offsets[dimension] + wanted.extents[dimension]};
    if (!slice.empty()) {
      const box whole{offsets, extents};
      const auto common = intersect(wanted, whole);
      if (!common) return {};
      auto last = common->offsets;
      for (std::size_t d = 0; d < last.size(); ++d) last[d] += common->extents[d] - 1;
      covered = {index_in(whole, common->offsets), index_in(whole, last) + 1};
    }
    return {(covered.begin - origin()) / length(), (covered.end - origin() - 1) / length() + 1};
  }
};

/// What some ranks have of some tensors.
struct shard_map {
  std::map<std::uint64_t, tensor_group> groups{};
  std::map<shard_rule, range_set> rules{};  ///< With the places of the ranks that follow each.

  /// The two must have no rank in common.
  void merge(shard_map other) {
    groups.merge(other.groups);
    for (const auto& [rule, places] : other.rules) rules[rule].merge(places);
  }

  /// Calls `visit(box, rank)` for each piece of that group that overlaps `wanted`.
  template <class Visit>
  void for_each_piece(std::uint64_t group, const box& wanted, Visit visit) const {
    for (auto each = rules.lower_bound({group}); each != rules.end(); ++each) {
      const auto& rule = each->first;
      if (rule.group != group) break;
      std::pair<int, std::vector<box>> last{-1, {}};
      rule.axis.for_each(each->second, rule.indexes_near(wanted), [&](int index, int rank) {
        if (index != last.first) last = {index, rule.boxes_at(index)};
        for (const auto& part : last.second) {
          if (overlap(part, wanted)) visit(part, rank);
        }
      });
    }
  }
};

template <class Io>
void fields(Io io, tensor_group& group) {
  io("id", group.id);
  io("dtype", group.type);
  io("shape", group.shape);
  io("names", *group.list);
}

template <class Io>
void fields(Io io, range_set& set) {
  io("places", set.edges);
}

template <class Io>
void fields(Io io, shard_rule& rule) {
  io("group", rule.group);
  io("offsets", rule.offsets);
  io("extents", rule.extents);
  io("stride", rule.axis.stride);
  io("size", rule.axis.size);
  io("dimension", rule.dimension);
  io("slice", rule.slice);
}

template <class Io>
void fields(Io io, shard_map& map) {
  io("groups", map.groups);
  io("rules", map.rules);
}

}  // namespace stint::detail
