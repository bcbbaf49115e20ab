#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include <stint/core/detail/hash.hpp>
#include <stint/core/detail/histogram.hpp>
#include <stint/core/mesh.hpp>
#include <stint/device/detail/copier.hpp>

namespace stint::detail {

/// Nothing if the device cannot compute it. The blocks must stand still until it returns.
inline std::optional<std::uint64_t> digest_of(const std::vector<block>& blocks, copier& device) {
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
  const auto rest = on_device.empty() ? std::optional<std::uint64_t>{0} : device.digest(on_device);
  return rest ? std::optional{sum + *rest} : std::nullopt;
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
