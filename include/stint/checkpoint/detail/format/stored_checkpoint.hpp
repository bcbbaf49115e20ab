#pragma once

#include <fmt/core.h>

#include <algorithm>
#include <mutex>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include <stint/checkpoint/detail/format/manifest.hpp>
#include <stint/checkpoint/detail/format/names.hpp>
#include <stint/core/detail/posix.hpp>
#include <stint/store/detail/in_parallel.hpp>

namespace stint::detail {

/// The ranks' regions leave a gap or overlap, so that no save of them can ever be completed.
struct layout_error : config_error {
  using config_error::config_error;
};

inline manifest read_manifest(const any_store& run, const std::string& folder) {
  const auto key = manifest_key(folder);
  const auto text = read_text(run, key);
  if (!text) throw damage_error{run.locate(key) + " is missing"};
  return decode_manifest(*text, run.locate(key));
}

/// An open checkpoint, whose pieces are the sources for a `restore_plan`. Every read is verified,
/// and whatever does not match the manifest throws `damage_error` with the file's name.
class stored_checkpoint {
 public:
  stored_checkpoint(any_store run, std::string folder, manifest contents)
      : store_{std::move(run)}, folder_{std::move(folder)}, contents_{std::move(contents)} {
    for (const auto& file : contents_.files) {
      for (const auto& each : file.pieces) {
        sources_.emplace(each.name, source{&each, [this, &file, &each](auto chunk, auto into) {
                                             read(file, each, chunk, into);
                                           }});
      }
    }
  }

  stored_checkpoint(const any_store& run, const std::string& folder)
      : stored_checkpoint{run, folder, read_manifest(run, folder)} {}

  const manifest& contents() const { return contents_; }
  const source_index& sources() const { return sources_; }
  std::string path() const { return store_.locate(folder_); }

  /// One block without memory for each tensor, in name order.
  std::vector<block> whole_tensors() const {
    std::vector<block> tensors;
    for (const auto& [name, each] : sources_) {
      if (!tensors.empty() && tensors.back().name == name) continue;
      const auto& part = *each.part;
      tensors.push_back({{name, part.type, part.shape, whole_box(part.shape)}, nullptr, true});
    }
    return tensors;
  }

  /// Throws `config_error` unless every element of every tensor is stored exactly once.
  void require_exact_cover() const {
    const auto tensors = whole_tensors();
    const restore_plan everything{addresses_of(tensors), sources_, "another rank's state"};
    if (!everything.gaps().empty()) {
      throw layout_error{"no rank holds part of " + name_some(everything.gaps()) +
                         "; check the regions and split_over"};
    }
    for (const auto& tensor : tensors) {
      std::size_t stored = 0;
      const auto [first, last] = sources_.equal_range(tensor.name);
      for (auto each = first; each != last; ++each) stored += each->second.part->bytes();
      if (stored != tensor.bytes()) {
        throw layout_error{"the ranks' regions of '" + tensor.name + "' overlap"};
      }
    }
  }

  void verify(const stored_file& file) {
    check_size_and_header(file);
    std::vector<std::pair<const stored_piece*, std::size_t>> chunks;
    for (const auto& each : file.pieces) {
      for (std::size_t i = 0; i < each.checksums.size(); ++i) chunks.emplace_back(&each, i);
    }
    const auto threads = std::clamp<std::size_t>(file.bytes / (4 * chunk_bytes), 1, 5);
    in_parallel(threads, threads, [&](std::size_t first) {
      const auto scratch = map_pages(chunk_bytes);
      for (auto i = first; i < chunks.size(); i += threads) {
        const auto [part, chunk] = chunks[i];
        read(file, *part, chunk, {scratch.get(), size_of_chunk(chunk, part->bytes())});
      }
    });
  }

 private:
  [[noreturn]] void report(const stored_file& file, const std::string& problem) const {
    throw damage_error{store_.locate(key_below(folder_, file.name)) + " is " + problem};
  }

  bool matches(const stored_file& file, std::uint64_t offset, std::span<std::byte> into,
               const std::string& expected) const {
    const auto got = store_.read(key_below(folder_, file.name), offset, into);
    if (!got) report(file, "missing");
    return *got == into.size() && checksum(into) == expected;
  }

  /// Checks a file's size and header, once. A restore needs neither, but other readers of it do.
  void check_size_and_header(const stored_file& file) {
    if (const std::scoped_lock lock{checked_mutex_}; !checked_.insert(&file).second) return;
    const auto size = store_.size(key_below(folder_, file.name));
    if (!size) report(file, "missing");
    if (*size != file.bytes) {
      report(file, fmt::format("damaged: it has {} bytes, not {}", *size, file.bytes));
    }
    std::vector<std::byte> header(file.header_bytes);
    if (!matches(file, 0, header, file.header_checksum)) {
      report(file, "damaged: its header does not match its checksum");
    }
  }

  void read(const stored_file& file, const stored_piece& part, std::size_t chunk,
            std::span<std::byte> into) {
    check_size_and_header(file);
    if (!matches(file, part.file_offset + chunk * chunk_bytes, into, part.checksums[chunk])) {
      report(file, "damaged: tensor '" + part.name + "' does not match its checksum");
    }
  }

  any_store store_;
  std::string folder_;
  manifest contents_;
  source_index sources_;
  std::mutex checked_mutex_;
  std::set<const stored_file*> checked_;
};

}  // namespace stint::detail
