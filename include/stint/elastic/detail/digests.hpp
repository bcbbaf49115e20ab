#pragma once

#include <algorithm>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include <stint/core/detail/hash.hpp>
#include <stint/core/detail/histogram.hpp>
#include <stint/core/mesh.hpp>
#include <stint/device/detail/copier.hpp>

namespace stint::detail {

inline constexpr std::size_t digest_chunk_bytes = std::size_t{4} << 20U;

/// Pins the memory that digests need, so that no step has to.
inline void prepare_digests(copier& device) {
  if (!device.is_host() && !device.digest({})) device.bounce_buffer(2 * digest_chunk_bytes);
}

/// For a device that has no digest kernel: hashes one chunk on the host while the next is copied.
inline std::uint64_t digest_through_host(const std::vector<block>& blocks, copier& device) {
  constexpr auto stride = digest_chunk_bytes;
  auto* buffer = device.bounce_buffer(2 * stride);
  std::uint64_t digest = 0;
  for (const auto& each : blocks) {
    auto of_block = std::hash<std::string>{}(each.name);
    std::span<std::byte> arrived;
    for (std::size_t at = 0; at < each.bytes() || !arrived.empty(); at += stride) {
      const auto left = each.bytes() - std::min(at, each.bytes());
      const std::span next{buffer + at % (2 * stride), std::min(stride, left)};
      if (!next.empty()) device.enqueue(next.data(), each.data + at, next.size());
      of_block = scramble(of_block + hash_of(std::exchange(arrived, next)));
      device.synchronize();
    }
    digest += of_block;
  }
  return digest;
}

/// The blocks must stand still until it returns.
inline std::uint64_t digest_of(const std::vector<block>& blocks, copier& device) {
  device.synchronize();
  std::uint64_t sum = 0;
  std::vector<block> on_device;
  for (const auto& each : blocks) {
    if (each.bytes() == 0) continue;
    if (device.is_host() || !device.holds(each.data)) {
      sum += scramble(hash_of({each.data, each.bytes()}) + std::hash<std::string>{}(each.name));
    } else {
      on_device.push_back(each);
    }
  }
  if (on_device.empty()) return sum;
  const auto on_gpu = device.digest(on_device);
  return sum + (on_gpu ? *on_gpu : digest_through_host(on_device, device));
}

/// A rank's blocks that other ranks also hold, under a name that exactly those ranks give them.
inline std::map<std::string, std::vector<block>> replicated_parts(const std::vector<block>& blocks,
                                                                  const mesh& ranks) {
  std::map<std::string, std::vector<block>> parts;
  for (const auto& each : blocks) {
    // A small value can have padding, in which ranks may differ.
    if (each.on_host || ranks.across_others(each.split_over).count == 1) continue;
    std::string name;
    for (const auto& axis : each.split_over) {
      name += " " + axis + "=" + std::to_string(ranks.along(axis).index);
    }
    parts[name].push_back(each);
  }
  return parts;
}

/// The value that more than half gave, if any.
inline std::optional<std::uint64_t> majority_of(const histogram& values) {
  for (const auto& [value, ranks] : values) {
    if (2 * ranks > total_of(values)) return value;
  }
  return std::nullopt;
}

}  // namespace stint::detail
