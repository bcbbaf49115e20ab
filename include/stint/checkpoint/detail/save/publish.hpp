#pragma once

#include <fmt/core.h>

#include <functional>
#include <span>
#include <string>

#include <stint/checkpoint/detail/format/safetensors.hpp>
#include <stint/checkpoint/detail/format/stored_checkpoint.hpp>
#include <stint/core/mesh.hpp>

// How the ranks' shards become a checkpoint. Each rank stores its shards and then a receipt that
// lists them. The rank that finds all receipts creates the manifest, so no rank waits for another.
namespace stint::detail {

inline void create_new(const any_store& run, const std::string& key,
                       std::span<const std::byte> bytes, const arrival& await = {}) {
  if (await ? run.create_streaming(key, bytes, await) : run.create(key, bytes)) return;
  throw storage_error{run.locate(key) + " exists already, and is never overwritten"};
}

/// Checksums an image as it arrives. `inspect` sees each chunk while it is in the cache.
inline stored_file describe_shard(
    const tensor_file& file, std::span<const std::byte> image, const arrival& await,
    const std::function<void(const block&, std::span<const std::byte>)>& inspect = {}) {
  auto offset = file.header.size();
  stored_file stored{file.name, file.bytes, offset, checksum(image.first(offset))};
  for (const auto& each : file.blocks) {
    stored.pieces.push_back({each, offset});
    for (std::size_t chunk = 0; chunk < chunks_in(each.bytes()); ++chunk) {
      const auto bytes = image.subspan(offset, size_of_chunk(chunk, each.bytes()));
      await(offset += bytes.size());
      stored.pieces.back().checksums.push_back(checksum(bytes));
      if (inspect) inspect(each, bytes);
    }
  }
  return stored;
}

inline std::string receipt_key(version at, int rank) {
  return fmt::format("{}/receipts/{:05}.json", checkpoint_key(at), rank);
}

/// Stores this rank's receipt. True if this call also completed the checkpoint.
inline bool submit_receipt(const any_store& run, const manifest& receipt, int rank) {
  const auto folder = checkpoint_key(receipt.at);
  const auto key_of = [&](int owner) { return receipt_key(receipt.at, owner); };
  create_new(run, key_of(rank), bytes_of(encode_manifest(receipt)));
  // Starting from different places, the early finishers each find a gap after a few probes.
  for (int hop = 1; hop < receipt.ranks; ++hop) {
    if (!run.size(key_of((rank + hop) % receipt.ranks))) return false;
  }

  auto whole = receipt;
  whole.files.clear();
  for (int owner = 0; owner < receipt.ranks; ++owner) {
    const auto text = read_text(run, key_of(owner));
    if (!text) return false;  // Another rank got here first, and is tidying up.
    auto part = decode_manifest(*text, run.locate(key_of(owner)));
    for (auto& file : part.files) whole.files.push_back(std::move(file));
  }
  const stored_checkpoint assembled{run, folder, std::move(whole)};
  assembled.require_exact_cover();
  if (!run.create(manifest_key(folder), bytes_of(encode_manifest(assembled.contents()))))
    return false;
  run.remove(key_below(folder, "receipts"));
  return true;
}

}  // namespace stint::detail
