#pragma once

#include <algorithm>
#include <cstring>
#include <functional>
#include <map>
#include <span>
#include <string>
#include <vector>

#include <stint/core/detail/block.hpp>
#include <stint/core/error.hpp>
#include <stint/device/detail/copier.hpp>

// Healing from peers, resharding, loading and exporting a checkpoint are all this one plan.
namespace stint::detail {

/// Pieces are checksummed, and so read, in chunks of this size. It is part of the format.
inline constexpr std::size_t chunk_bytes = std::size_t{4} << 20U;

constexpr std::size_t chunks_in(std::size_t bytes) {
  return (bytes + chunk_bytes - 1) / chunk_bytes;
}

constexpr std::size_t size_of_chunk(std::size_t index, std::size_t piece_bytes) {
  return std::min(chunk_bytes, piece_bytes - index * chunk_bytes);
}

/// A piece that can be had from somewhere.
struct source {
  const piece* part;
  /// Fills `into` with verified bytes, or throws. Empty if the piece is this process's own.
  std::function<void(std::size_t chunk, std::span<std::byte> into)> read_chunk;
};

/// Each tensor's sources, the most preferred first.
using source_index = std::multimap<std::string, source>;

class restore_plan {
 public:
  /// Writes nothing. Throws `config_error` if a source, described by `origin`, has another dtype
  /// or shape than the tensor that is wanted.
  restore_plan(const std::vector<const block*>& wanted, const source_index& sources,
               const std::string& origin) {
    for (const auto* target : wanted) cover(*target, sources, origin);
  }

  /// The tensors that the sources do not cover.
  const std::vector<std::string>& gaps() const { return gaps_; }

  /// `device` may be null if all targets are on the host.
  void execute(copier* device) const {
    if (transfers_.empty()) return;
    const auto landing = device != nullptr ? device->allocate_host(chunk_bytes) : nullptr;
    std::vector<std::byte> plain(device != nullptr ? 0 : chunk_bytes);
    chunk_cursor cursor{device, device != nullptr ? landing.get() : plain.data()};
    try {
      for (const auto& each : transfers_) cursor.move(each);
    } catch (...) {
      cursor.settle();
      throw;
    }
    cursor.settle();
  }

 private:
  struct transfer {
    const source* from;
    const block* to;
    box part;
  };

  /// Holds the chunk that the transfers have reached.
  struct chunk_cursor {
    copier* device;
    std::byte* landing;
    const source* holder = nullptr;
    std::size_t index = 0;

    void settle() const {
      if (device != nullptr) device->synchronize();
    }

    void move(const transfer& next) {
      const auto bytes = [unit = size_of(next.to->type)](std::int64_t elements) {
        return static_cast<std::size_t>(elements) * unit;
      };
      for_each_run(next.part, next.from->part->region, next.to->region,
                   [&](std::int64_t from, std::int64_t to, std::int64_t count) {
                     copy_run(next, bytes(from), next.to->data + bytes(to), bytes(count));
                   });
    }

    void copy_run(const transfer& next, std::size_t offset, std::byte* to, std::size_t left) {
      while (left > 0) {
        load(*next.from, offset / chunk_bytes);
        const auto* from = landing + offset % chunk_bytes;
        const auto count = std::min(left, chunk_bytes - offset % chunk_bytes);
        if (next.to->on_host) {
          std::memcpy(to, from, count);
        } else {
          device->enqueue(to, from, count);
        }
        offset += count;
        to += count;
        left -= count;
      }
    }

    void load(const source& from, std::size_t chunk) {
      if (holder == &from && index == chunk) return;
      settle();
      from.read_chunk(chunk, {landing, size_of_chunk(chunk, from.part->bytes())});
      holder = &from;
      index = chunk;
    }
  };

  void cover(const block& target, const source_index& sources, const std::string& origin) {
    std::vector<box> missing;
    if (target.bytes() > 0) missing.push_back(target.region);
    const auto [first, last] = sources.equal_range(target.name);
    for (auto each = first; each != last; ++each) {
      const auto& offered = each->second;
      require_same_tensor(target, *offered.part, origin);
      std::vector<box> rest;
      for (const auto& hole : missing) {
        const auto common = intersect(hole, offered.part->region);
        if (!common) {
          rest.push_back(hole);
          continue;
        }
        if (offered.read_chunk) transfers_.push_back({&offered, &target, *common});
        subtract(hole, *common, rest);
      }
      missing = std::move(rest);
      if (missing.empty()) break;
    }
    if (!missing.empty() && (gaps_.empty() || gaps_.back() != target.name)) {
      gaps_.push_back(target.name);
    }
  }

  static void require_same_tensor(const piece& here, const piece& there,
                                  const std::string& origin) {
    if (here.type == there.type && here.shape == there.shape) return;
    const auto text = [](const piece& part) {
      return std::string{name_of(part.type)} + " " + to_text(part.shape);
    };
    throw config_error{"tensor '" + here.name + "' is " + text(here) + " here but " + text(there) +
                       " in " + origin};
  }

  std::vector<transfer> transfers_;
  std::vector<std::string> gaps_;
};

/// Names the first few, for a message.
inline std::string name_some(const std::vector<std::string>& names) {
  constexpr std::size_t shown = 4;
  std::string text;
  for (std::size_t i = 0; i < std::min(shown, names.size()); ++i) {
    text += (i > 0 ? ", '" : "'") + names[i] + "'";
  }
  if (names.size() > shown) text += " and " + std::to_string(names.size() - shown) + " more";
  return text;
}

inline std::vector<const block*> addresses_of(const std::vector<block>& blocks) {
  std::vector<const block*> addresses;
  addresses.reserve(blocks.size());
  for (const auto& each : blocks) addresses.push_back(&each);
  return addresses;
}

}  // namespace stint::detail
