#pragma once

#include <fmt/core.h>

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <map>
#include <mutex>
#include <set>
#include <string>
#include <utility>

#include <stint/checkpoint/detail/format/manifest.hpp>
#include <stint/checkpoint/detail/sharding/coverage.hpp>
#include <stint/core/detail/random.hpp>
#include <stint/store/detail/in_parallel.hpp>

// How the writers' shards become a checkpoint. Each writer stores its shards and then its index.
// The last to finish gets all their receipts and creates the manifest, so none waits for another.
namespace stint::detail {

/// What some writers have stored. It grows with them only by a short checksum each.
struct receipt {
  manifest part{};
  std::map<int, std::string> index_checksums{};  ///< By writer.

  /// `part` must have the index's description.
  void add(const shard_index& index, const std::string& text) {
    receipt one{{.at = index.at, .ranks = index.writer.count, .shards = {{}, index.rules}},
                {{index.writer.index, short_checksum_of(text)}}};
    one.part.files = index.files.size() + 1;
    one.part.bytes = text.size();
    for (const auto& each : index.files) one.part.bytes += each.bytes;
    merge(std::move(one));
  }

  /// The fingerprints stay.
  void merge(receipt other) {
    part.at = other.part.at;
    part.ranks = other.part.ranks;
    part.shards.merge(std::move(other.part.shards));
    part.files += other.part.files;
    part.bytes += other.part.bytes;
    index_checksums.merge(other.index_checksums);
  }
};

template <class Io>
void fields(Io io, receipt& stored) {
  fields(io, stored.part.at);
  io("ranks", stored.part.ranks);
  io("fingerprint", stored.part.identity);
  io("live_fingerprint", stored.part.settings);
  io("data_order", stored.part.data_order);
  io("shards", stored.part.shards);
  io("files", stored.part.files);
  io("bytes", stored.part.bytes);
  io("index_checksums", stored.index_checksums);
}

/// False if the checkpoint is complete already. Throws `state_error` if it never can be.
inline bool create_manifest(const any_store& run, receipt all) {
  auto& whole = all.part;
  require_exact_cover(whole.shards);
  for (const auto& [writer, digits] : all.index_checksums) whole.index_checksums += digits;
  return run.create(manifest_key(checkpoint_key(whole.at)), bytes_of(encode_manifest(whole)));
}

/// Adds to `described` the description of an index, unless one like it is among those `seen`.
inline void read_description_once(const shard_index& index, const std::string& path,
                                  std::set<std::uint64_t>& seen, manifest& described) try {
  if (seen.insert(hash_of(bytes_of(index.description))).second)
    read_description(json::parse(index.description), described);
} catch (const json::exception& problem) {
  throw damage_error{fmt::format("{} is damaged: {}", path, problem.what())};
}

inline receipt read_receipts(const any_store& run, version at, int writers) {
  receipt all;
  std::set<std::uint64_t> descriptions;
  std::mutex mutex;
  const auto count = static_cast<std::size_t>(writers);
  in_parallel(count, requests_for(count), [&](std::size_t number) {
    const position writer{static_cast<int>(number), writers};
    const auto key = index_key(checkpoint_key(at), writer.index);
    const auto text = read_metadata(run, key);
    const auto index = decode_index(text, run.locate(key));
    if (index.at != at || index.writer != writer)
      throw damage_error{run.locate(key) + " is of another save"};
    const std::scoped_lock lock{mutex};
    read_description_once(index, run.locate(key), descriptions, all.part);
    all.add(index, text);
  });
  require_possible(all.part.shards, writers);
  return all;
}

/// Whether a folder of indexes has those of all its writers.
inline bool is_folder_full(const any_store& run, version at, int folder, int writers) {
  const auto is_index = [](const std::string& name) { return name.ends_with(".index"); };
  return std::ranges::count_if(run.list(index_folder(checkpoint_key(at), folder)), is_index) ==
         std::min(indexes_per_folder, writers - folder * indexes_per_folder);
}

inline bool has_all_indexes(const any_store& run, version at, int writers) {
  std::atomic<bool> are_all_full = true;
  const auto folders = static_cast<std::size_t>(writers - 1) / indexes_per_folder + 1;
  in_parallel(folders, 32, [&](std::size_t folder) {
    if (are_all_full && !is_folder_full(run, at, int(folder), writers)) are_all_full = false;
  });
  return are_all_full;
}

/// For one process that makes sure of a save whose last writer may have failed to complete it. True
/// if this call did.
inline bool complete_if_written(const any_store& run, version at, int writers) {
  return !is_complete(run, at) && has_all_indexes(run, at, writers) &&
         create_manifest(run, read_receipts(run, at, writers));
}

/// For a writer that has stored its index, and can talk to no other. True if this call completed
/// the checkpoint.
///
/// A writer lists only the folder that its index is in. Of those who find that full, one lists all
/// folders, and of those who find all full, one reads the indexes. So the requests are linear in
/// the writers even if they all finish at once.
inline bool complete_through_store(const any_store& run, version at, position writer) {
  const auto claims = key_below(checkpoint_key(at), "claims");
  const auto wins = [&, ticket = std::to_string(random_bits())](const std::string& claim) {
    return create_or_recognize(run, key_below(claims, claim), ticket);
  };
  const int folder = writer.index / indexes_per_folder;
  if (!is_folder_full(run, at, folder, writer.count)) return false;
  if (writer.count > indexes_per_folder &&
      !(wins(std::to_string(folder)) && has_all_indexes(run, at, writer.count))) {
    return false;
  }
  if (!wins("all")) return false;
  try {
    return !is_complete(run, at) && create_manifest(run, read_receipts(run, at, writer.count));
  } catch (const storage_error&) {
    exception_from([&] { run.remove(claims); });  // Another process may have more luck.
    throw;
  }
}

}  // namespace stint::detail
