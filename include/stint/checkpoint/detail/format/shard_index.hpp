#pragma once

#include <fmt/core.h>

#include <cstdint>
#include <cstring>
#include <map>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include <stint/checkpoint/detail/format/checked_json.hpp>
#include <stint/checkpoint/detail/format/safetensors.hpp>
#include <stint/checkpoint/detail/format/stored_rules.hpp>
#include <stint/core/mesh.hpp>

// A writer's index: where its pieces are in its files, and their checksums.
// `docs/checkpoint-format.md` has the format.
namespace stint::detail {

/// After its header, a file has the pieces of one set after another.
struct stored_file {
  std::string name{};
  std::uint64_t bytes = 0;
  std::uint64_t header_bytes = 0;
  std::string header_checksum{};
  std::vector<piece_set> sets{};

  /// The files of a writer lie one after another in memory, each on a page's boundary.
  std::size_t footprint() const { return round_up(bytes, safetensors_alignment); }
};

struct shard_index {
  version at{};
  position writer{};
  std::map<shard_rule, range_set> rules{};
  std::vector<stored_file> files{};
  /// A line of JSON that only the completion of a checkpoint parses: see `description_of`.
  std::string description{};
  std::vector<std::uint64_t> checksums{};  ///< One for each chunk, in the files' order.
};

template <class Io>
void fields(Io io, piece_set& set) {
  io("group", set.group);
  fields(io, set.region);
}

template <class Io>
void fields(Io io, stored_file& file) {
  io("name", file.name);
  io("bytes", file.bytes);
  io("header_bytes", file.header_bytes);
  io("header_xxh3", file.header_checksum);
  io("sets", file.sets);
}

template <class Io>
void fields(Io io, shard_index& index) {
  fields(io, index.at);
  io("writer", index.writer.index);
  io("ranks", index.writer.count);
  io("files", index.files);
}

/// Indexes are kept in folders of this many, so that one listing shows whether a folder is full.
inline constexpr int indexes_per_folder = 256;

inline std::string index_folder(const std::string& checkpoint, int number) {
  return key_below(checkpoint, fmt::format("indexes/{:03}", number));
}

inline std::string index_key(const std::string& checkpoint, int writer) {
  return fmt::format("{}/{:05}.index", index_folder(checkpoint, writer / indexes_per_folder),
                     writer);
}

inline std::string encode_index(const shard_index& index) {
  auto head = json_writer::write(index);
  head["rules"] = rules_to_json(index.rules);
  const auto checksums = std::as_bytes(std::span{index.checksums});
  auto text = first_line_for(head);
  text.reserve(text.size() + index.description.size() + 1 + checksums.size());
  text.append(index.description).append("\n");
  text.append(reinterpret_cast<const char*>(checksums.data()), checksums.size());
  return with_checksum(std::move(text));
}

/// Throws `damage_error`.
inline shard_index decode_index(const std::string& text, const std::string& path) {
  return decode_checked(text, path, [&] {
    const auto description = text.find('\n') + 1;
    const auto checksums = text.find('\n', description) + 1;
    if (checksums == 0) throw damage_error{"it has too few lines"};
    const auto head = json::parse(std::string_view{text}.substr(0, description));
    shard_index index;
    json_reader::read(head, index);
    index.rules = rules_from_json(head.at("rules"));
    for (const auto& each : index.files) require_plain_name(each.name);
    index.description = text.substr(description, checksums - 1 - description);
    index.checksums.resize((text.size() - checksums) / sizeof(std::uint64_t));
    text.copy(reinterpret_cast<char*>(index.checksums.data()),
              index.checksums.size() * sizeof(std::uint64_t), checksums);
    return index;
  });
}

/// The part of an index's checksum that the manifest has, so that it takes no other run's index.
inline constexpr std::size_t short_checksum_digits = 8;

inline std::string short_checksum_of(const std::string& index_text) {
  return index_text.substr(index_text.find(':') + 2, short_checksum_digits);
}

/// Gives a file that has only pieces its safetensors header, and returns that.
inline std::string add_header(stored_file& file,
                              const std::map<std::uint64_t, tensor_group>& groups) {
  std::vector<header_item> items;
  for (const auto& set : file.sets) {
    const auto& group = groups.at(set.group);
    for (const auto& name : group.names()) items.push_back({&name, group.type, &set.region});
  }
  auto header = safetensors_header(items, true);
  file.header_bytes = header.size();
  file.header_checksum = checksum(bytes_of(header));
  file.bytes += header.size();
  return header;
}

}  // namespace stint::detail
