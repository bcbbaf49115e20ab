#pragma once

#include <fmt/core.h>

#include <cstddef>
#include <set>
#include <span>
#include <string>

#include <stint/checkpoint/detail/save/publish.hpp>
#include <stint/checkpoint/detail/save/staging_area.hpp>
#include <stint/core/event.hpp>
#include <stint/elastic/detail/snapshot/shared_memory_pool.hpp>

namespace stint::detail {

/// Writes one slot as its rank's part of a checkpoint. Whether that made the checkpoint complete.
inline bool flush_slot(const shared_memory_pool& memory, const slot_label& label,
                       const any_store& run) {
  if (is_complete(run, label.at) || run.size(receipt_key(label.at, label.rank))) return false;
  std::string text(label.manifest_bytes, '\0');
  memory.read(label.slot, label.image_bytes, std::as_writable_bytes(std::span{text}));
  const auto receipt = decode_manifest(text, "a snapshot");
  const auto mapped = map_file(memory.fd(), shared_memory_pool::offset_of(label.slot),
                               label.image_bytes, PROT_READ);

  const std::byte* start = mapped.get();
  for (const auto& file : receipt.files) {
    const std::span image{start, file.bytes};
    for (const auto& part : file.pieces) {
      for (std::size_t chunk = 0; chunk < part.checksums.size(); ++chunk) {
        const auto bytes = image.subspan(part.file_offset + chunk * chunk_bytes,
                                         size_of_chunk(chunk, part.bytes()));
        if (checksum(bytes) != part.checksums[chunk]) throw damage_error{"a snapshot is damaged"};
      }
    }
    run.create(key_below(checkpoint_key(label.at), file.name), image);
    start += staging_area::footprint(file);
  }
  return !is_complete(run, label.at) && submit_receipt(run, receipt, label.rank);
}

/// Turns the two newest snapshots in this process's care into checkpoints, as far as they go. Every
/// survivor does so without talking, and whichever version they cover between them is complete.
/// A slot's image is its shard files as a save would have written them.
inline void flush_snapshots(const shared_memory_pool& memory, const any_store& run,
                            version last_saved, const event_sink& on_event) {
  const auto labels = memory.inventory();
  std::set<version, std::greater<>> versions;
  for (const auto& each : labels) versions.insert(each.at);
  for (int written = 0; const auto at : versions) {
    if (++written > 2 || at <= last_saved) break;
    for (const auto& each : labels) try {
        if (each.at != at || !memory.is_own_or_orphaned(each.slot)) continue;
        if (!flush_slot(memory, each, run)) continue;
        on_event({"checkpoint",
                  at.generation,
                  {{"step", at.step}, {"status", "durable"}, {"blocked_s", 0.0}}});
      } catch (const error& problem) {
        // The keeper of the other copy may have been quicker.
        if (is_complete(run, at) || run.size(receipt_key(at, each.rank))) continue;
        on_event({"warning",
                  at.generation,
                  {{"cause", fmt::format("cannot save step {}: {}", at.step, problem.what())}}});
      }
  }
}

}  // namespace stint::detail
