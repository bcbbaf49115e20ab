#pragma once

#include <cstdint>
#include <cstring>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include <stint/core/detail/json.hpp>
#include <stint/core/detail/posix.hpp>

namespace stint::detail {

/// The layout of a safetensors file that a save, a snapshot or an export writes: the header, and
/// then the blocks one after another.
struct tensor_file {
  static constexpr std::size_t alignment = 4096;

  std::string name{};
  std::vector<block> blocks{};
  std::string header{};
  std::size_t bytes = 0;

  /// Orders the blocks widest first, which keeps each aligned, and builds the header. A shard's
  /// header also tells PyTorch's distributed checkpoint reader where each block belongs.
  void lay_out(bool as_shard) {
    const auto unordered = std::exchange(blocks, {});
    for (std::size_t width = sizeof(double); width > 0; width /= 2) {
      for (const auto& each : unordered) {
        if (size_of(each.type) == width) blocks.push_back(each);
      }
    }
    json tensors;
    json placements;
    std::int64_t offset = 0;
    for (const auto& each : blocks) {
      const json_writer entry{&tensors[each.name]};
      const auto begin = std::exchange(offset, offset + static_cast<std::int64_t>(each.bytes()));
      entry("dtype", each.type);
      entry("shape", each.region.extents);
      entry("data_offsets", dims{begin, offset});
      json_writer{&placements[each.name]}("saved_offsets", each.region.offsets);
    }
    std::map<std::string, std::string> metadata{{"format", "pt"}};
    if (as_shard) {
      metadata["DCP_VERSION"] = "1.0";
      metadata["DCP_SHARDING_INFO"] = to_line(placements);
    }
    json_writer{&tensors}("__metadata__", metadata);
    header = std::string(sizeof(std::uint64_t), '\0') + to_line(tensors);
    header.resize(round_up(header.size(), alignment), ' ');
    const std::uint64_t length = header.size() - sizeof(std::uint64_t);
    std::memcpy(header.data(), &length, sizeof length);
    bytes = header.size() + static_cast<std::size_t>(offset);
  }

  /// Puts the header into `image`, and calls `visit(block, its place in the image)` for each.
  template <class Visit>
  void place_in(std::byte* image, Visit visit) const {
    header.copy(reinterpret_cast<char*>(image), header.size());
    image += header.size();
    for (const auto& each : blocks) {
      visit(each, image);
      image += each.bytes();
    }
  }
};

}  // namespace stint::detail
