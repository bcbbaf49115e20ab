#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include <stint/checkpoint/detail/sharding/shard_map.hpp>

// What a restore reads from: pieces in a file, in a snapshot, or in another rank's memory.
namespace stint::detail {

/// Pieces are checksummed, and so read, in chunks of this size. It is part of the format.
inline constexpr std::size_t chunk_bytes = std::size_t{4} << 20U;

constexpr std::size_t chunks_in(std::size_t bytes) {
  return (bytes + chunk_bytes - 1) / chunk_bytes;
}

constexpr std::size_t size_of_chunk(std::size_t index, std::size_t piece_bytes) {
  return std::min(chunk_bytes, piece_bytes - index * chunk_bytes);
}

/// Orders the sets of a file: the widest types first, which keeps each piece aligned.
inline std::pair<int, std::uint64_t> storage_order(dtype type, std::uint64_t set_id) {
  return {-static_cast<int>(size_of(type)), set_id};
}

class piece_reader;

/// A piece set, as one holder has it.
struct source_set {
  const tensor_group* group = nullptr;
  box region{};
  std::uint64_t id = 0;            ///< By which the reader knows it.
  piece_reader* reader = nullptr;  ///< Null if the pieces are this process's own.
  int holder = 0;                  ///< A rank, now or when it wrote them.
  std::size_t piece_bytes = group->bytes_of(region);
};

/// One piece.
struct source {
  const source_set* set = nullptr;
  std::size_t position = 0;  ///< Of its tensor in the group.

  const std::string& name() const { return set->group->names()[position]; }
  bool operator==(const source&) const = default;
};

struct chunk_id : source {
  std::size_t number = 0;

  std::size_t bytes() const { return size_of_chunk(number, set->piece_bytes); }
  bool operator==(const chunk_id&) const = default;
};

/// Reads the pieces of one holder.
class piece_reader {
 public:
  piece_reader() = default;
  piece_reader(const piece_reader&) = delete;
  piece_reader& operator=(const piece_reader&) = delete;
  virtual ~piece_reader() = default;

  /// Fills `into` with the verified chunks, one after another, or throws.
  virtual void read(std::span<const chunk_id> chunks, std::span<std::byte> into) = 0;

  /// Whether the holder is another rank of this generation, with the pieces in its live state.
  virtual bool is_peer() const { return false; }
};

/// Appends the pieces of the tensor `name` that may overlap `wanted`, the most preferred first.
using source_finder =
    std::function<void(const std::string& name, const piece& wanted, std::vector<source>& found)>;

}  // namespace stint::detail
