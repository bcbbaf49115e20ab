#pragma once

#include <fmt/core.h>

#include <cstdint>
#include <cstring>
#include <span>
#include <string>

#include <stint/core/detail/json.hpp>
#include <stint/core/detail/posix.hpp>

// Writes the headers of safetensors files, for shards and for exports.
namespace stint::detail {

inline constexpr std::size_t safetensors_alignment = 4096;

struct header_item {
  const std::string* name;
  dtype type;
  const box* region;
};

/// The header of a file that has these pieces one after another, padded to a page. The widest types
/// must come first, which keeps each aligned. A shard's header also tells PyTorch's distributed
/// checkpoint reader where each piece belongs.
inline std::string safetensors_header(std::span<const header_item> items, bool is_shard) {
  std::string header = std::string(sizeof(std::uint64_t), '\0') + "{";
  std::string placements;
  std::int64_t offset = 0;
  for (const auto& [name, type, region] : items) {
    const auto quoted = to_line(*name);
    const auto end = offset + volume(region->extents) * static_cast<std::int64_t>(size_of(type));
    header += fmt::format(R"({}:{{"dtype":"{}","shape":{},"data_offsets":[{},{}]}},)", quoted,
                          name_of(type), to_text(in_values(region->extents, type)), offset, end);
    placements += fmt::format(R"({}{}:{{"saved_offsets":{}}})", placements.empty() ? "" : ",",
                              quoted, to_text(in_values(region->offsets, type)));
    offset = end;
  }
  json metadata{{"format", "pt"}};
  if (is_shard) {
    metadata["DCP_VERSION"] = "1.0";
    metadata["DCP_SHARDING_INFO"] = "{" + placements + "}";
  }
  header.append(R"("__metadata__":)").append(to_line(metadata)).append("}");
  header.resize(round_up(header.size(), safetensors_alignment), ' ');
  const std::uint64_t length = header.size() - sizeof length;
  std::memcpy(header.data(), &length, sizeof length);
  return header;
}

}  // namespace stint::detail
