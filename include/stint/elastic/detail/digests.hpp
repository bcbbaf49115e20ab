#pragma once

#include <algorithm>
#include <cstdint>
#include <map>
#include <mutex>
#include <numeric>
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
  if (!device.is_host() && !device.digests({})) device.bounce_buffer(2 * digest_chunk_bytes);
}

/// For a device that has no digest kernel: hashes one chunk on the host while the next is copied.
inline std::uint64_t digest_through_host(const block& whole, copier& device) {
  constexpr auto stride = digest_chunk_bytes;
  auto* buffer = device.bounce_buffer(2 * stride);
  auto digest = std::hash<std::string>{}(whole.name);
  std::span<std::byte> arrived;
  for (std::size_t at = 0; at < whole.bytes() || !arrived.empty(); at += stride) {
    const auto left = whole.bytes() - std::min(at, whole.bytes());
    const std::span next{buffer + at % (2 * stride), std::min(stride, left)};
    if (!next.empty()) device.enqueue(next.data(), whole.data + at, next.size());
    digest = scramble(digest + hash_of(std::exchange(arrived, next)));
    device.synchronize();
  }
  return digest;
}

/// A digest of each block, after the queued update. The blocks must stand still until it returns.
inline std::vector<std::uint64_t> digests_of(const std::vector<block>& blocks, copier& device) {
  std::vector<block> on_device;
  std::vector<std::size_t> device_places;
  std::vector<std::size_t> host_places;
  for (std::size_t i = 0; i < blocks.size(); ++i) {
    if (blocks[i].bytes() == 0) continue;
    const bool is_on_device = !device.is_host() && device.holds(blocks[i].data);
    (is_on_device ? device_places : host_places).push_back(i);
    if (is_on_device) on_device.push_back(blocks[i]);
  }

  std::vector<std::uint64_t> digests(blocks.size());
  if (!on_device.empty()) {
    const std::scoped_lock lock{device.digest_mutex()};
    const auto by_kernel = device.digests(on_device);
    for (std::size_t i = 0; i < on_device.size(); ++i) {
      digests[device_places[i]] =
          by_kernel ? (*by_kernel)[i] : digest_through_host(on_device[i], device);
    }
  } else {
    device.synchronize();
  }
  for (const auto i : host_places) {
    const auto& each = blocks[i];
    digests[i] = scramble(hash_of({each.data, each.bytes()}) + std::hash<std::string>{}(each.name));
  }
  return digests;
}

inline std::uint64_t digest_of(const std::vector<block>& blocks, copier& device) {
  const auto digests = digests_of(blocks, device);
  return std::accumulate(digests.begin(), digests.end(), std::uint64_t{0});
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
