#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <map>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <unordered_map>
#include <vector>

#include <stint/checkpoint/detail/format/shard_index.hpp>
#include <stint/checkpoint/detail/load/chunk_reader.hpp>
#include <stint/store/detail/in_parallel.hpp>

namespace stint::detail {

/// Reads and verifies one writer's pieces, in a checkpoint or in a snapshot. It fetches the
/// writer's index when that is first needed. Any thread may call.
class shard_reader : public piece_reader {
 public:
  /// `shards` must have the writer's groups, and outlive the reader.
  explicit shard_reader(const shard_map& shards) : groups_{&shards.groups} {}

  const shard_index& index() {
    const std::scoped_lock lock{mutex_};
    if (index_) return *index_;
    auto loaded = load_index();
    if (!lay_out(loaded)) report_index("its pieces do not fill its files");
    return index_.emplace(std::move(loaded));
  }

  /// Chunks that are neighbours in a file are one request.
  void read(std::span<const chunk_id> chunks, std::span<std::byte> into) override {
    const auto& known = index();
    while (!chunks.empty()) {
      const auto first = place_of(chunks[0]);
      std::vector<std::uint64_t> expected;
      std::size_t bytes = 0;
      for (const auto& each : chunks) {
        const auto next = place_of(each);
        if (next.file != first.file || next.offset != first.offset + bytes) break;
        expected.push_back(known.checksums[next.checksum]);
        bytes += each.bytes();
      }
      const bool is_whole = read_file(first.file, first.offset, into.first(bytes));
      for (const auto sum : expected) {
        const auto& chunk = chunks[0];
        if (!is_whole) report(first.file, "it has been cut short");
        if (hash_of(into.first(chunk.bytes())) != sum)
          report(first.file, "tensor '" + chunk.name() + "' does not match its checksum");
        into = into.subspan(chunk.bytes());
        chunks = chunks.subspan(1);
      }
    }
  }

  /// Reads every piece of one file.
  void verify_pieces(std::size_t file) {
    const auto& stored = index().files[file];
    std::vector<source_set> sets;
    sets.reserve(stored.sets.size());
    read_schedule all;
    for (const auto& each : stored.sets) {
      const auto& set =
          sets.emplace_back(source_set{&groups_->at(each.group), each.region, each.id(), this});
      for (std::size_t position = 0; position < set.group->names().size(); ++position) {
        for (std::size_t number = 0; number < chunks_in(set.piece_bytes); ++number)
          all.add({{&set, position}, number}, nullptr);
      }
    }
    const auto threads = std::clamp<std::size_t>(all.batches.size() / 4, 1, 5);
    in_parallel(threads, threads, [&](std::size_t first) {
      const auto scratch = map_pages(chunk_bytes);
      for (auto i = first; i < all.batches.size(); i += threads) {
        const auto& batch = all.batches[i];
        read(std::span{all.chunks}.subspan(batch.first, batch.count), {scratch.get(), batch.bytes});
      }
    });
  }

 protected:
  virtual shard_index load_index() = 0;
  /// Whether the file had all those bytes.
  virtual bool read_file(std::size_t file, std::uint64_t offset, std::span<std::byte> into) = 0;
  /// These throw.
  virtual void report(std::size_t file, const std::string& damage) = 0;
  virtual void report_index(const std::string& damage) = 0;

 private:
  struct place {
    std::size_t file = 0;
    std::uint64_t offset = 0;
    std::size_t checksum = 0;
  };

  /// Notes where each set begins. False if the index contradicts itself or the groups.
  bool lay_out(const shard_index& loaded) {
    place next;
    for (const auto& file : loaded.files) {
      next.offset = file.header_bytes;
      for (const auto& set : file.sets) {
        const auto group = groups_->find(set.group);
        if (group == groups_->end() || !fits(set.region, group->second.shape)) return false;
        const auto count = group->second.names().size();
        const auto bytes = group->second.bytes_of(set.region);
        if (next.offset > file.bytes || bytes > (file.bytes - next.offset) / count) return false;
        starts_[set.id()] = next;
        next.offset += count * bytes;
        next.checksum += count * chunks_in(bytes);
      }
      if (next.offset != file.bytes) return false;
      ++next.file;
    }
    return next.checksum == loaded.checksums.size();
  }

  place place_of(const chunk_id& chunk) {
    const auto start = starts_.find(chunk.set->id);
    if (start == starts_.end()) report_index("it lacks tensor '" + chunk.name() + "'");
    const auto [file, offset, checksum] = start->second;
    const auto bytes = chunk.set->piece_bytes;
    return {file, offset + chunk.position * bytes + chunk.number * chunk_bytes,
            checksum + chunk.position * chunks_in(bytes) + chunk.number};
  }

  const std::map<std::uint64_t, tensor_group>* groups_;
  std::mutex mutex_;
  std::optional<shard_index> index_;
  std::unordered_map<std::uint64_t, place> starts_;  ///< By the sets' ids.
};

}  // namespace stint::detail
