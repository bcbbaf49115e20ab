#pragma once

#include <fmt/core.h>

#include <algorithm>
#include <cstdint>
#include <list>
#include <map>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include <stint/checkpoint/detail/format/names.hpp>
#include <stint/checkpoint/detail/format/stored_checkpoint.hpp>
#include <stint/checkpoint/detail/load/mismatch.hpp>
#include <stint/core/detail/json.hpp>
#include <stint/store/store.hpp>

// Opens the tensors that `load_pretrained` reads. Other programs may have written the safetensors
// headers and indexes, so nothing in them is trusted, and any defect throws `damage_error` with the
// file's name.
namespace stint::detail {

/// The format's own limit for a header. It serves for an index too.
inline constexpr std::uint64_t most_json_bytes = 100'000'000;

struct header_entry : tensor_form {
  std::uint64_t begin = 0;  ///< In the file.
  std::uint64_t end = 0;
};

inline void read_exactly(const any_store& from, const std::string& key, std::uint64_t offset,
                         std::span<std::byte> into) {
  if (from.read(key, offset, into) == into.size()) return;
  throw damage_error{from.locate(key) + " has been cut short or removed while it was being read"};
}

inline json read_json_object(const any_store& from, const std::string& key, std::uint64_t offset,
                             std::uint64_t bytes) {
  if (bytes > most_json_bytes) throw damage_error{fmt::format("it has {} bytes of JSON", bytes)};
  std::string text(bytes, '\0');
  read_exactly(from, key, offset, std::as_writable_bytes(std::span{text}));
  auto parsed = json::parse(text);
  if (!parsed.is_object()) throw damage_error{"its JSON is not an object"};
  return parsed;
}

/// Calls `read` with the file's size, and adds the file's name to the errors that it throws.
template <class Read>
auto read_foreign(const any_store& from, const std::string& key, const char* kind, Read read) {
  const auto size = from.size(key);
  if (!size) throw damage_error{from.locate(key) + " is missing"};
  const auto refusal = [&](const std::exception& problem) {
    return damage_error{fmt::format("{} is not {}: {}", from.locate(key), kind, problem.what())};
  };
  try {
    return read(*size);
  } catch (const damage_error& problem) {
    throw refusal(problem);
  } catch (const json::exception& problem) {
    throw refusal(problem);
  }
}

inline header_entry decode_entry(const std::string& name, const json& fields,
                                 std::uint64_t data_start) {
  header_entry entry;
  dims range;
  const json_reader read{&fields};
  read("dtype", entry.type);
  read("shape", entry.shape);
  read("data_offsets", range);
  if (!is_valid_shape(entry.shape) || range.size() != 2 || range[0] < 0 || range[1] < range[0]) {
    throw damage_error{fmt::format("tensor '{}' has an impossible shape or place", name)};
  }
  entry.begin = data_start + static_cast<std::uint64_t>(range[0]);
  entry.end = data_start + static_cast<std::uint64_t>(range[1]);
  const auto type = dtype_named(entry.type);
  const auto shape = type ? in_elements(entry.shape, *type) : std::nullopt;
  if (type && shape &&
      static_cast<std::uint64_t>(volume(*shape)) * size_of(*type) != entry.end - entry.begin) {
    throw damage_error{fmt::format("tensor '{}' is {} but has {} bytes", name, entry.text(),
                                   entry.end - entry.begin)};
  }
  return entry;
}

inline void require_tiling(const std::map<std::string, header_entry>& entries,
                           std::uint64_t data_start, std::uint64_t size) {
  std::vector<std::pair<std::uint64_t, std::uint64_t>> ranges;
  ranges.reserve(entries.size());
  for (const auto& [name, entry] : entries) ranges.emplace_back(entry.begin, entry.end);
  std::ranges::sort(ranges);
  auto reached = data_start;
  for (const auto& [begin, end] : ranges) {
    if (begin != reached) {
      throw damage_error{fmt::format("its tensors overlap or leave a gap at byte {}", reached)};
    }
    reached = end;
  }
  if (reached == size) return;
  throw damage_error{fmt::format("it has {} bytes, but its header describes {}", size, reached)};
}

inline std::map<std::string, header_entry> read_safetensors_header(const any_store& from,
                                                                   const std::string& key) {
  return read_foreign(from, key, "a sound safetensors file", [&](std::uint64_t size) {
    std::uint64_t length = 0;
    if (size < sizeof length) throw damage_error{fmt::format("it has only {} bytes", size)};
    const auto first = std::as_writable_bytes(std::span{&length, 1});
    read_exactly(from, key, 0, first);
    if (std::ranges::equal(first, bytes_of("version "))) {
      throw damage_error{"it is a Git LFS pointer; fetch the file with git lfs pull"};
    }
    if (length > size - sizeof length) {
      throw damage_error{fmt::format("it has {} bytes, but claims a header of {}", size, length)};
    }
    const auto header = read_json_object(from, key, sizeof length, length);
    std::map<std::string, header_entry> entries;
    for (const auto& [name, fields] : header.get_ref<const json::object_t&>()) {
      if (name != "__metadata__")
        entries[name] = decode_entry(name, fields, sizeof length + length);
    }
    require_tiling(entries, sizeof length + length, size);
    return entries;
  });
}

/// The name of the file that holds each tensor.
inline std::map<std::string, std::string> read_safetensors_index(const any_store& from,
                                                                 const std::string& key) {
  return read_foreign(from, key, "a sound safetensors index", [&](std::uint64_t size) {
    const auto index = read_json_object(from, key, 0, size);
    std::map<std::string, std::string> file_of;
    json_reader{&index}("weight_map", file_of);
    for (const auto& [tensor, file] : file_of) require_plain_name(file);
    return file_of;
  });
}

/// Reads the tensors of a safetensors file. A set is one tensor, and its id is its offset.
class foreign_file final : public piece_reader {
 public:
  foreign_file(any_store from, std::string key) : store_{std::move(from)}, key_{std::move(key)} {}

  void read(std::span<const chunk_id> chunks, std::span<std::byte> into) override {
    const auto offset_of = [](const chunk_id& each) {
      return each.set->id + each.number * chunk_bytes;
    };
    while (!chunks.empty()) {
      const auto start = offset_of(chunks[0]);
      std::size_t bytes = 0;
      for (; !chunks.empty() && offset_of(chunks[0]) == start + bytes; chunks = chunks.subspan(1))
        bytes += chunks[0].bytes();
      read_exactly(store_, key_, start, into.first(bytes));
      into = into.subspan(bytes);
    }
  }

 private:
  any_store store_;
  std::string key_;
};

/// Opens a checkpoint, a safetensors file or an index for `load_pretrained`, and presents its
/// tensors as sources.
class stored_tensors {
 public:
  /// `key` is the file or the index, or the folder that holds one of the three.
  stored_tensors(any_store from, std::string key) : store_{std::move(from)}, key_{std::move(key)} {
    while (key_.ends_with('/')) key_.pop_back();
    if (!is_file(key_) && !is_index(key_)) key_ = choose_in(key_);
    if ((is_file(key_) || is_index(key_)) && !store_.size(key_))
      throw config_error{"there is no " + path()};
    if (is_file(key_)) {
      for (const auto& [name, entry] : read_safetensors_header(store_, key_))
        add(key_, name, entry);
    } else if (is_index(key_)) {
      open_index();
    } else {
      forms_ = forms_of(checkpoint_.emplace(store_, key_).contents().shards);
    }
  }

  const tensor_forms& forms() const { return forms_; }
  /// Has nothing for a tensor whose type is not a `dtype`, or whose rows end inside a byte.
  source_finder sources() {
    if (checkpoint_) return checkpoint_->sources();
    return [this](const std::string& name, const piece& /*wanted*/, std::vector<source>& found) {
      if (const auto set = sets_.find(name); set != sets_.end()) found.push_back({&set->second});
    };
  }

  std::string path() const { return store_.locate(key_); }

 private:
  static bool is_file(const std::string& key) { return key.ends_with(".safetensors"); }
  static bool is_index(const std::string& key) { return key.ends_with(".safetensors.index.json"); }

  /// Finds what to open in a folder: the folder itself if it is a checkpoint, or its one index or
  /// file.
  std::string choose_in(const std::string& folder) const {
    if (store_.size(manifest_key(folder))) return folder;
    std::vector<std::string> files;
    std::vector<std::string> indexes;
    for (const auto& name : store_.list(folder)) {
      if (is_file(name)) files.push_back(name);
      if (is_index(name)) indexes.push_back(name);
    }
    const auto& choice = indexes.empty() ? files : indexes;
    if (choice.empty()) {
      throw config_error{path() + " has no manifest.json and no safetensors file; name a model's " +
                         "folder, or one folder under a run's checkpoints/"};
    }
    if (choice[0].starts_with("shard-")) {
      throw config_error{path() + " is not a complete checkpoint: it has no manifest.json"};
    }
    if (choice.size() == 1) return key_below(folder, choice[0]);
    throw config_error{fmt::format("{} has {}; name one{}", path(), name_some(choice),
                                   indexes.empty() ? ", or add the index that joins them" : "")};
  }

  void open_index() {
    const auto folder = key_.substr(0, key_.rfind('/') + 1);
    std::map<std::string, std::map<std::string, header_entry>> headers;
    for (const auto& [name, file] : read_safetensors_index(store_, key_)) {
      const auto key = folder + file;
      if (!headers.contains(key)) headers[key] = read_safetensors_header(store_, key);
      const auto entry = headers[key].find(name);
      if (entry == headers[key].end()) {
        throw damage_error{
            fmt::format("{} lacks '{}', which {} places there", store_.locate(key), name, path())};
      }
      add(key, name, entry->second);
    }
  }

  void add(const std::string& key, const std::string& name, const header_entry& entry) {
    forms_[name] = {entry.type, entry.shape};
    const auto type = dtype_named(entry.type);
    const auto shape = type ? in_elements(entry.shape, *type) : std::nullopt;
    if (!type || !shape) return;
    const auto& group = groups_.emplace_back(tensor_group::of(*type, *shape, {name}));
    auto* file = &files_.try_emplace(key, store_, key).first->second;
    sets_.emplace(name, source_set{&group, whole_box(*shape), entry.begin, file});
  }

  any_store store_;
  std::string key_;
  std::optional<stored_checkpoint> checkpoint_;
  std::list<tensor_group> groups_;
  std::map<std::string, foreign_file> files_;
  std::map<std::string, source_set> sets_;  ///< By name.
  tensor_forms forms_;
};

}  // namespace stint::detail
