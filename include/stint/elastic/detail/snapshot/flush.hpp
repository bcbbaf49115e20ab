#pragma once

#include <fmt/core.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <set>
#include <span>
#include <string>

#include <stint/checkpoint/detail/save/completion.hpp>
#include <stint/core/event.hpp>
#include <stint/elastic/detail/snapshot/slot_reader.hpp>

namespace stint::detail {

/// Stores the share in one slot as a save would have: its files with their headers, then its index.
inline void store_slot(const shared_memory_pool& memory, const slot_label& label,
                       const any_store& run) {
  const auto folder = checkpoint_key(label.at);
  const auto read = [&](std::uint64_t offset, std::span<std::byte> into) {
    memory.read(label.slot, offset, into);
  };
  manifest described;
  slot_reader slot{described.shards};
  auto index = read_slot_index(label, read);
  slot.open(label, read, index);
  read_description(json::parse(index.description), described);
  for (std::size_t number = 0; number < index.files.size(); ++number) {
    slot.verify_pieces(number);
    auto& file = index.files[number];
    const auto header = add_header(file, described.shards.groups);
    const auto produce = [&](std::uint64_t offset, std::span<std::byte> into) {
      const auto count = offset < header.size() ? header.copy(reinterpret_cast<char*>(into.data()),
                                                              into.size(), offset)
                                                : 0;
      if (count < into.size())
        slot.read_file(number, offset + count - header.size(), into.subspan(count));
    };
    run.create_from(key_below(folder, file.name), file.bytes, produce);
  }
  run.create(index_key(folder, label.rank), bytes_of(encode_index(index)));
}

/// Writes one slot as its rank's part of a checkpoint. Whether that made the checkpoint complete.
inline bool flush_slot(const shared_memory_pool& memory, const slot_label& label,
                       const any_store& run) {
  if (is_complete(run, label.at)) return false;
  // The keepers of one share make up for a process that was lost while it completed the checkpoint.
  if (run.size(index_key(checkpoint_key(label.at), label.rank)))
    return label.rank == 0 && complete_if_written(run, label.at, label.ranks);
  store_slot(memory, label, run);
  return complete_through_store(run, label.at, {label.rank, label.ranks});
}

/// Turns the two newest snapshots in this process's care into checkpoints, as far as they go. Every
/// survivor does so without talking, and whichever version they cover between them is complete.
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
        if (is_complete(run, at) || run.size(index_key(checkpoint_key(at), each.rank))) continue;
        on_event({"warning",
                  at.generation,
                  {{"cause", fmt::format("cannot save step {}: {}", at.step, problem.what())}}});
      }
  }
}

}  // namespace stint::detail
