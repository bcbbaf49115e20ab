#pragma once

#include <fmt/core.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <set>
#include <span>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include <stint/checkpoint/detail/format/manifest.hpp>
#include <stint/checkpoint/detail/load/source.hpp>
#include <stint/checkpoint/detail/save/write_share.hpp>
#include <stint/checkpoint/detail/sharding/local_shards.hpp>
#include <stint/core/state.hpp>
#include <stint/device/detail/copier.hpp>

namespace stint::detail {

/// A snapshot leaves out the files' headers, which only other programs need.
enum class with_headers : std::uint8_t { no, yes };

/// How this rank's share of a state becomes an *image*: its shard files, one after another in
/// memory. It is made once, and serves every save or snapshot until the layout changes.
class shard_plan {
 public:
  /// No `writers` means all ranks.
  shard_plan(const state_contents& whole, const mesh& ranks, const std::vector<int>& writers,
             with_headers mode)
      : writer{writers.empty() ? position{ranks.rank(), ranks.size()}
                               : place_among(writers, ranks, {})},
        made_for_{purpose_of(whole, ranks, writers)} {
    const write_share share{whole.blocks, ranks, writers};
    // Some of the ranks are no mesh, so their rules follow none of its axes.
    const mesh of_writers =
        writers.empty() ? ranks : mesh{writer.index, writer.count, {{"writer"}}};
    local_shards mine{share.blocks(), of_writers};
    shards = std::move(mine.map);
    // A file can hold one box of a tensor, so a flat range that is several boxes takes several.
    std::vector<std::vector<const local_set*>> by_file;
    for (const auto& set : mine.sets) {
      by_file.resize(std::max(by_file.size(), set.ordinal + 1));
      by_file[set.ordinal].push_back(&set);
    }
    for (auto& sets : by_file) {
      std::ranges::sort(sets, {}, [](const local_set* set) {
        return storage_order(set->blocks[0]->type, set->id());
      });
      add_file(fmt::format("shard-{:05}-model-{:05}-of-{:05}.safetensors", ranks.rank() + 1,
                           files.size() + 1, by_file.size()),
               sets, mode);
    }
  }

  bool is_for(const state_contents& whole, const mesh& ranks,
              const std::vector<int>& writers = {}) const {
    return made_for_ == purpose_of(whole, ranks, writers);
  }

  /// The tensor that has that byte of the image.
  std::string name_at(std::size_t offset) const {
    for (const auto& file : files) {
      auto left = offset - file.header_bytes;
      for (const auto& set : file.sets) {
        const auto& group = shards.groups.at(set.group);
        const auto piece_bytes = group.bytes_of(set.region);
        if (left < piece_bytes * group.names().size()) return group.names()[left / piece_bytes];
        left -= piece_bytes * group.names().size();
      }
      offset -= file.footprint();
    }
    return {};
  }

  /// Sees a chunk of a tensor, but not of a small value, while it is in the cache.
  using inspector = std::function<void(const std::string& name, dtype, std::span<const std::byte>)>;

  /// Checksums an image as it arrives.
  std::vector<std::uint64_t> checksums_of(const std::byte* image, const arrival& await,
                                          const inspector& inspect = {}) const {
    std::vector<std::uint64_t> sums;
    std::size_t start = 0;
    std::size_t arrived = 0;
    for (const auto& file : files) {
      std::size_t offset = start + file.header_bytes;
      for (const auto& set : file.sets) {
        const auto& group = shards.groups.at(set.group);
        const auto piece_bytes = group.bytes_of(set.region);
        const bool inspects = inspect && !small_groups_.contains(group.id);
        for (const auto& name : group.names()) {
          for (std::size_t chunk = 0; chunk < chunks_in(piece_bytes); ++chunk) {
            const std::span part{image + offset, size_of_chunk(chunk, piece_bytes)};
            offset += part.size();
            if (offset > arrived) await(arrived = std::min(round_up(offset, chunk_bytes), bytes));
            sums.push_back(hash_of(part));
            if (inspects) inspect(name, group.type, part);
          }
        }
      }
      start += file.footprint();
    }
    return sums;
  }

  position writer;
  shard_map shards;
  std::vector<stored_file> files;
  std::vector<std::string> headers;  ///< One for each file.
  std::size_t bytes = 0;             ///< Of the image.
  /// In the image's order. None crosses a multiple of `chunk_bytes`.
  std::vector<copier::gathered> tensor_copies;
  std::vector<copier::gathered> small_copies;
  /// For a snapshot, the memory that each chunk of `checksums_of` is a copy of.
  std::vector<std::span<const std::byte>> chunk_sources;

 private:
  /// The state's revision, the rank, the mesh's axes, and the writers.
  using purpose =
      std::tuple<std::uint64_t, int, std::vector<std::pair<std::string, int>>, std::vector<int>>;

  static purpose purpose_of(const state_contents& whole, const mesh& ranks,
                            const std::vector<int>& writers) {
    std::vector<std::pair<std::string, int>> axes;
    for (const auto& [name, size] : ranks.axes()) axes.emplace_back(name, size);
    return {whole.blocks.revision(), ranks.rank(), std::move(axes), writers};
  }

  void add_file(std::string name, const std::vector<const local_set*>& sets, with_headers mode) {
    auto& file = files.emplace_back(stored_file{std::move(name)});
    for (const auto* set : sets) {
      file.sets.push_back(*set);
      file.bytes += set->blocks.size() * set->blocks[0]->bytes();
    }
    headers.push_back(mode == with_headers::yes ? add_header(file, shards.groups) : "");
    std::size_t offset = bytes + file.header_bytes;
    for (const auto* set : sets) {
      const auto& first = *set->blocks[0];
      const auto piece_bytes = first.bytes();
      if (first.on_host) small_groups_.insert(set->group);
      for (const auto* each : set->blocks) {
        add_copy(first.on_host ? small_copies : tensor_copies, {each->data, offset, piece_bytes});
        offset += piece_bytes;
        for (std::size_t i = 0; mode == with_headers::no && i < chunks_in(piece_bytes); ++i)
          chunk_sources.emplace_back(each->data + i * chunk_bytes, size_of_chunk(i, piece_bytes));
      }
    }
    bytes += file.footprint();
  }

  static void add_copy(std::vector<copier::gathered>& copies, copier::gathered rest) {
    while (rest.bytes > 0) {
      const auto count = std::min(rest.bytes, chunk_bytes - rest.offset % chunk_bytes);
      copies.push_back({rest.from, rest.offset, count});
      rest = {rest.from + count, rest.offset + count, rest.bytes - count};
    }
  }

  purpose made_for_;
  std::set<std::uint64_t> small_groups_;
};

}  // namespace stint::detail
