#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include <stint/checkpoint/detail/format/shard_index.hpp>

// Opens checkpoints of format 1, whose manifest lists every piece of every file. Each piece becomes
// a group and a rule, and each file a writer with an index, so that all else reads one format.
namespace stint::detail {

/// Adds a file's pieces to `shards`, and gives its index.
inline shard_index index_from_format_1(const json& listed, int writer, shard_map& shards) {
  shard_index index;
  auto& file = index.files.emplace_back();
  const json_reader read_file{&listed};
  read_file("name", file.name);
  read_file("bytes", file.bytes);
  read_file("header_bytes", file.header_bytes);
  read_file("header_xxh3", file.header_checksum);
  require_plain_name(file.name);
  for (const auto& entry : listed.at("pieces").get_ref<const json::array_t&>()) {
    piece part;
    std::vector<std::string> checksums;
    const json_reader read{&entry};
    read("name", part.name);
    read("dtype", part.type);
    read("shape", part.shape);
    read("xxh3", checksums);
    auto& region = part.region;
    fields(read, region);
    if (!is_valid_shape(part.shape) || !fits(region, part.shape))
      throw damage_error{"its entry for tensor '" + part.name + "' is impossible"};
    const auto group = tensor_group::of(part.type, part.shape, {part.name});
    for (const auto& each : checksums) index.checksums.push_back(std::stoull(each, nullptr, 16));
    if (volume(region.extents) > 0)
      shards.rules[{group.id, region.offsets, region.extents}].merge(range_set::of(writer));
    file.sets.push_back({group.id, std::move(region)});
    shards.groups.try_emplace(group.id, group);
  }
  return index;
}

}  // namespace stint::detail
