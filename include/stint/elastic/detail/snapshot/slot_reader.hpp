#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <utility>

#include <stint/checkpoint/detail/format/shard_reader.hpp>
#include <stint/elastic/detail/snapshot/shared_memory_pool.hpp>
#include <stint/net/detail/channel.hpp>

// Reads and verifies the share that one slot holds, in this host's pool or in another's.
namespace stint::detail {

using slot_bytes = std::function<void(std::uint64_t offset, std::span<std::byte> into)>;

struct damaged_slot : damage_error {
  explicit damaged_slot(int rank) : damage_error{"a snapshot is damaged"}, owner{rank} {}

  int owner;
};

inline shard_index read_slot_index(const slot_label& label, const slot_bytes& read) {
  if (label.index_bytes > channel::max_frame / 2) throw damaged_slot{label.rank};
  std::string text(label.index_bytes, '\0');
  read(label.image_bytes, std::as_writable_bytes(std::span{text}));
  try {
    auto index = decode_index(text, "a snapshot");
    if (index.at == label.at && index.writer.index == label.rank) return index;
  } catch (const damage_error&) {  // NOLINT(bugprone-empty-catch)
  }
  throw damaged_slot{label.rank};
}

class slot_reader final : public shard_reader {
 public:
  using shard_reader::shard_reader;

  /// Call before the first read. A plan can be made earlier. Pass the index if it is at hand.
  void open(const slot_label& label, slot_bytes read, std::optional<shard_index> known = {}) {
    label_ = label;
    read_ = std::move(read);
    known_ = std::move(known);
  }

  bool read_file(std::size_t file, std::uint64_t offset, std::span<std::byte> into) override {
    for (const auto& each : std::span{index().files}.first(file)) offset += each.footprint();
    read_(offset, into);
    return true;
  }

 private:
  shard_index load_index() override {
    return known_ ? *std::exchange(known_, {}) : read_slot_index(label_, read_);
  }
  void report(std::size_t /*file*/, const std::string& damage) override { report_index(damage); }
  void report_index(const std::string& /*damage*/) override { throw damaged_slot{label_.rank}; }

  slot_label label_;
  slot_bytes read_;
  std::optional<shard_index> known_;
};

}  // namespace stint::detail
