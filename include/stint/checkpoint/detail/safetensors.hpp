#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <span>
#include <string>
#include <vector>

#include <stint/core/detail/json.hpp>
#include <stint/core/detail/posix.hpp>

namespace stint::detail {

/// The layout of one safetensors file: its header, then its blocks one after another.
struct tensor_file {
  static constexpr std::size_t alignment = 4096;

  std::string name{};
  std::vector<block> blocks{};
  std::string header{};
  std::size_t bytes = 0;

  /// Orders the blocks widest first, which keeps each aligned, and builds the header. A shard's
  /// header also tells PyTorch's distributed checkpoint reader where each block belongs.
  void lay_out(bool as_shard) {
    std::ranges::stable_sort(blocks, std::greater{},
                             [](const block& each) { return size_of(each.type); });
    json tensors;
    json placements = json::object();
    std::size_t offset = 0;
    for (const auto& each : blocks) {
      auto& entry = tensors[each.name];
      entry["dtype"] = std::string{name_of(each.type)};
      entry["shape"] = each.region.extents;
      entry["data_offsets"] = std::vector{offset, offset + each.bytes()};
      placements[each.name]["saved_offsets"] = each.region.offsets;
      offset += each.bytes();
    }
    auto& metadata = tensors["__metadata__"];
    metadata["format"] = "pt";
    if (as_shard) {
      metadata["DCP_VERSION"] = "1.0";
      metadata["DCP_SHARDING_INFO"] = to_line(placements);
    }
    header = std::string(sizeof(std::uint64_t), '\0') + to_line(tensors);
    header.resize(round_up(header.size(), alignment), ' ');
    const std::uint64_t length = header.size() - sizeof(std::uint64_t);
    std::memcpy(header.data(), &length, sizeof length);
    bytes = header.size() + offset;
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
