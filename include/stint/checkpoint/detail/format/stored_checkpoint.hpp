#pragma once

#include <fmt/core.h>

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include <stint/checkpoint/detail/format/manifest.hpp>
#include <stint/checkpoint/detail/format/shard_reader.hpp>
#include <stint/checkpoint/detail/load/shard_locator.hpp>

namespace stint::detail {

/// One writer's files in a store. Whatever does not match its index throws `damage_error` with the
/// file's name.
class stored_shard final : public shard_reader {
 public:
  /// Unless the index is `known`, it is read from the store. `whole` must outlive the shard.
  stored_shard(any_store run, std::string folder, const manifest& whole, int writer,
               const shard_index* known = nullptr)
      : shard_reader{whole.shards},
        store_{std::move(run)},
        folder_{std::move(folder)},
        whole_{&whole},
        writer_{writer},
        known_{known} {}

  /// Reads every byte of a file. A restore needs no header, but other programs do.
  void verify(std::size_t file) {
    const auto& stored = index().files[file];
    const auto size = store_.size(key_of(file));
    if (!size) report_missing(file);
    if (*size != stored.bytes)
      report(file, fmt::format("it has {} bytes, not {}", *size, stored.bytes));
    std::vector<std::byte> header(stored.header_bytes);
    if (!read_file(file, 0, header) || checksum(header) != stored.header_checksum)
      report(file, "its header does not match its checksum");
    verify_pieces(file);
  }

  void verify() {
    for (std::size_t file = 0; file < index().files.size(); ++file) verify(file);
  }

 private:
  std::string key_of(std::size_t file) { return key_below(folder_, index().files[file].name); }

  shard_index load_index() override {
    if (known_ != nullptr) return *known_;
    if (!whole_->has_index_files()) return whole_->listed_indexes.at(std::size_t(writer_));
    const auto key = index_key(folder_, writer_);
    const auto text = read_metadata(store_, key);
    auto loaded = decode_index(text, store_.locate(key));
    const auto expected = std::size_t(writer_) * short_checksum_digits;
    if (short_checksum_of(text) != whole_->index_checksums.substr(expected, short_checksum_digits))
      report_index("it belongs to another checkpoint");
    std::string{}.swap(loaded.description);
    return loaded;
  }

  bool read_file(std::size_t file, std::uint64_t offset, std::span<std::byte> into) override {
    const auto got = store_.read(key_of(file), offset, into);
    if (!got) report_missing(file);
    return got == into.size();
  }

  [[noreturn]] void report_missing(std::size_t file) {
    throw damage_error{store_.locate(key_of(file)) + " is missing"};
  }

  void report(std::size_t file, const std::string& damage) override {
    throw damage_error{store_.locate(key_of(file)) + " is damaged: " + damage};
  }

  void report_index(const std::string& damage) override {
    const auto key =
        whole_->has_index_files() ? index_key(folder_, writer_) : manifest_key(folder_);
    throw damage_error{store_.locate(key) + " is damaged: " + damage};
  }

  any_store store_;
  std::string folder_;
  const manifest* whole_;
  int writer_;
  const shard_index* known_;
};

/// An open checkpoint, whose pieces are the sources for a `restore_plan`. It reads the indexes of
/// only those writers that a plan takes pieces from.
class stored_checkpoint {
 public:
  stored_checkpoint(any_store run, std::string folder, manifest contents)
      : store_{std::move(run)}, folder_{std::move(folder)}, contents_{std::move(contents)} {}

  stored_checkpoint(const any_store& run, const std::string& folder)
      : stored_checkpoint{run, folder, read_manifest(run, folder)} {}

  const manifest& contents() const { return contents_; }
  std::string path() const { return store_.locate(folder_); }
  stored_shard shard(int writer) const { return {store_, folder_, contents_, writer}; }

  /// Valid as long as this object is.
  source_finder sources() {
    if (!locator_) {
      locator_.emplace(contents_.shards, [this](source_set& set, const std::vector<int>& writers) {
        set.holder = writers[0];
        set.reader =
            &shards_.try_emplace(set.holder, store_, folder_, contents_, set.holder).first->second;
      });
    }
    return locator_->finder();
  }

 private:
  any_store store_;
  std::string folder_;
  manifest contents_;
  std::map<int, stored_shard> shards_;
  std::optional<shard_locator> locator_;
};

}  // namespace stint::detail
