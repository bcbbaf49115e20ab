#pragma once

#include <fmt/core.h>

#include <algorithm>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include <stint/checkpoint/detail/format/safetensors.hpp>
#include <stint/core/mesh.hpp>

// Divides a state among the ranks that save it, and lays out this rank's shard files.
namespace stint::detail {

/// The rows of `whole` that begin within the bytes `share`, counted from the block's start.
inline std::optional<block> rows_within(block whole, flat_range share) {
  auto& [offsets, extents] = whole.region;
  const auto outer = static_cast<std::size_t>(
      std::ranges::find_if(extents, [](auto extent) { return extent > 1; }) - extents.begin());
  const auto rows = outer < extents.size() ? extents[outer] : 1;
  const auto row_bytes = static_cast<std::int64_t>(whole.bytes()) / rows;
  const auto first_row_from = [&](std::int64_t byte) {
    return std::clamp<std::int64_t>((byte + row_bytes - 1) / row_bytes, 0, rows);
  };
  const auto begin = first_row_from(share.begin);
  const auto end = first_row_from(share.end);
  if (begin == end) return std::nullopt;
  if (outer < extents.size()) {
    offsets[outer] += begin;
    extents[outer] = end - begin;
  }
  whole.data += begin * row_bytes;
  return whole;
}

/// This rank's position among the `writers` that hold the same blocks.
inline position place_among(const std::vector<int>& writers, const mesh& ranks,
                            const std::vector<std::string>& axes) {
  position place{0, 0};
  for (const int other : writers) {
    if (!ranks.shares_coordinates(other, axes)) continue;
    if (other == ranks.rank()) place.index = place.count;
    ++place.count;
  }
  return place;
}

/// What this rank writes. Ranks that hold the same blocks divide the bytes evenly among them,
/// without talking: each works out the same cuts from the mesh. No `writers` means all.
inline std::vector<block> share_to_write(const std::vector<block>& blocks, const mesh& ranks,
                                         const std::vector<int>& writers = {}) {
  std::map<std::vector<std::string>, std::multimap<std::string, const block*>> by_holders;
  for (const auto& each : blocks) by_holders[each.split_over].emplace(each.name, &each);

  std::vector<block> mine;
  for (const auto& [axes, held] : by_holders) {
    const auto holder =
        writers.empty() ? ranks.across_others(axes) : place_among(writers, ranks, axes);
    std::size_t total = 0;
    for (const auto& [name, each] : held) total += each->bytes();
    auto share = holder.share_of(static_cast<std::int64_t>(total));
    for (const auto& [name, each] : held) {
      const auto bytes = static_cast<std::int64_t>(each->bytes());
      if (bytes == 0) {
        if (volume(each->shape) == 0 && holder.index == 0) mine.push_back(*each);
      } else if (auto rows = rows_within(*each, share)) {
        mine.push_back(std::move(*rows));
      }
      share = {share.begin - bytes, share.end - bytes};
    }
  }
  return mine;
}

/// A file can hold one box of a tensor, so a flat range that is several boxes takes several files.
inline std::vector<tensor_file> plan_shards(const std::vector<block>& blocks, const mesh& ranks,
                                            const std::vector<int>& writers = {}) {
  std::vector<tensor_file> files;
  std::map<std::string, std::size_t> boxes_so_far;
  for (auto& each : share_to_write(blocks, ranks, writers)) {
    const auto file = boxes_so_far[each.name]++;
    if (file == files.size()) files.emplace_back();
    files[file].blocks.push_back(std::move(each));
  }
  for (std::size_t i = 0; i < files.size(); ++i) {
    files[i].name = fmt::format("shard-{:05}-model-{:05}-of-{:05}.safetensors", ranks.rank() + 1,
                                i + 1, files.size());
    files[i].lay_out(true);
  }
  return files;
}

}  // namespace stint::detail
