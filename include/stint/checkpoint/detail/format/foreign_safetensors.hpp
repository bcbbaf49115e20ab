#pragma once

#include <fmt/core.h>

#include <algorithm>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include <stint/checkpoint/detail/format/names.hpp>
#include <stint/checkpoint/detail/load/mismatch.hpp>
#include <stint/core/detail/json.hpp>
#include <stint/store/store.hpp>

// Reads safetensors headers and indexes. Other programs may have written them, so nothing in them
// is trusted, and any defect throws `damage_error` with the file's name.
namespace stint::detail {

/// The format's own limit for a header. It serves for an index too.
inline constexpr std::uint64_t most_json_bytes = 100'000'000;

struct header_entry : tensor_form {
  std::uint64_t begin = 0;  ///< In the file.
  std::uint64_t end = 0;
  dims offsets{};  ///< Of a piece in its tensor, in a shard of PyTorch's.
};

/// How a state holds a tensor: as it is stored or, for a type that `dtype` lacks, as the bytes or
/// the floats that its rows consist of.
inline tensor_form as_held(tensor_form stored) {
  const auto& type = stored.type;
  const bool is_complex = type == "C64";
  int quarters = is_complex ? 8 : 0;  // Of a held element, for each stored one.
  if (type.starts_with("F6_")) quarters = 3;
  if (type.ends_with("FNUZ")) quarters = 4;
  if (quarters == 0 || stored.shape.empty() || stored.shape.back() * quarters % 4 != 0)
    return stored;
  stored.shape.back() = stored.shape.back() * quarters / 4;
  return {is_complex ? "F32" : "U8", std::move(stored.shape)};
}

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
  const auto held = as_held(entry);
  const auto type = dtype_named(held.type);
  const auto shape = type ? in_elements(held.shape, *type) : std::nullopt;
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

/// PyTorch's distributed checkpoint has them as JSON within a string of the metadata.
inline void read_offsets(const json& header, std::map<std::string, header_entry>& entries) {
  const json::json_pointer place{"/__metadata__/DCP_SHARDING_INFO"};
  const auto all =
      header.contains(place) ? json::parse(header.at(place).get<std::string>()) : json{};
  for (auto& [name, entry] : entries) {
    if (all.is_null()) {
      entry.offsets.resize(entry.shape.size());
    } else {
      json_reader{&all.at(name)}("saved_offsets", entry.offsets);
    }
    if (entry.offsets.size() == entry.shape.size() && is_valid_shape(entry.offsets)) continue;
    throw damage_error{fmt::format("tensor '{}' has impossible offsets", name)};
  }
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
    read_offsets(header, entries);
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

}  // namespace stint::detail
