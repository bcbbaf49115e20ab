#pragma once

#include <fmt/core.h>

#include <cstdint>
#include <string>
#include <utility>
#include <vector>

#include <stint/checkpoint/detail/format/format_1.hpp>
#include <stint/checkpoint/detail/format/shard_index.hpp>
#include <stint/core/fingerprint.hpp>

// A checkpoint's manifest.json: its tensors, and the rules that say which writer has which piece.
// `docs/checkpoint-format.md` has the format.
namespace stint::detail {

inline constexpr int checkpoint_format = 2;

/// Describes a checkpoint or, on the way to one, the part that some of its writers have stored.
struct manifest {
  version at{};
  int ranks = 0;
  fingerprint identity{};
  fingerprint settings{};  ///< The live fingerprint.
  fingerprint data_order{};
  shard_map shards{};
  std::uint64_t files = 0;        ///< Shards and indexes.
  std::uint64_t bytes = 0;        ///< In those.
  std::string index_checksums{};  ///< Each writer's short one, in their order.
  /// Format 1 has no indexes of its own, but their contents in the manifest.
  std::vector<shard_index> listed_indexes{};

  bool has_index_files() const { return !index_checksums.empty(); }
  int writers() const {
    return has_index_files() ? ranks : static_cast<int>(listed_indexes.size());
  }
};

template <class Io>
void fingerprint_fields(Io io, auto& whole) {
  io("fingerprint", whole.identity);
  io("live_fingerprint", whole.settings);
  io.if_present("data_order", whole.data_order);
}

template <class Io>
void total_fields(Io io, auto& whole) {
  io("files", whole.files);
  io("bytes", whole.bytes);
  io("indexes_xxh3", whole.index_checksums);
}

/// The fingerprints and the tensors. Most of a job's writers have the same.
inline json description_of(const manifest& whole) {
  json description;
  fingerprint_fields(json_writer{&description}, whole);
  auto& groups = description["groups"] = json::array();
  for (const auto& [id, group] : whole.shards.groups) groups.push_back(json_writer::write(group));
  return description;
}

/// Takes the fingerprints, and adds the tensors.
inline void read_description(const json& description, manifest& whole) {
  fingerprint_fields(json_reader{&description}, whole);
  std::vector<tensor_group> groups;
  json_reader{&description}("groups", groups);
  for (auto& each : groups) {
    const auto id = each.id;
    whole.shards.groups.try_emplace(id, std::move(each));
  }
}

inline std::string encode_manifest(const manifest& whole) {
  auto object = description_of(whole);
  const json_writer write{&object};
  write("format", checkpoint_format);
  write("generation", whole.at.generation);
  write("step", whole.at.step);
  write("ranks", whole.ranks);
  total_fields(write, whole);
  object["rules"] = rules_to_json(whole.shards.rules);
  return with_checksum(first_line_for(object));
}

inline void read_format_1(const json& object, manifest& whole) {
  fingerprint_fields(json_reader{&object}, whole);
  for (const auto& file : object.at("files").get_ref<const json::array_t&>()) {
    auto index = index_from_format_1(file, whole.writers(), whole.shards);
    ++whole.files;
    whole.bytes += index.files[0].bytes;
    whole.listed_indexes.push_back(std::move(index));
  }
}

inline void read_format_2(const json& object, manifest& whole) {
  read_description(object, whole);
  total_fields(json_reader{&object}, whole);
  whole.shards.rules = rules_from_json(object.at("rules"));
  if (whole.ranks < 1 ||
      whole.index_checksums.size() != std::size_t(whole.ranks) * short_checksum_digits) {
    throw damage_error{"it does not have a checksum for each rank"};
  }
  require_possible(whole.shards, whole.ranks);
}

/// Throws `damage_error`, or `config_error` for a format that this release does not know.
inline manifest decode_manifest(const std::string& text, const std::string& path) {
  manifest whole;
  const int format = decode_checked(text, path, [&] {
    const auto object = json::parse(text);
    const json_reader read{&object};
    int number = 0;
    read("format", number);
    if (number != 1 && number != 2) return number;
    fields(read, whole.at);
    read("ranks", whole.ranks);
    number == 1 ? read_format_1(object, whole) : read_format_2(object, whole);
    return number;
  });
  if (format == 1 || format == 2) return whole;
  throw config_error{fmt::format("{} has format version {}, but this release reads only up to {}",
                                 path, format, checkpoint_format)};
}

inline manifest read_manifest(const any_store& run, const std::string& folder) {
  const auto key = manifest_key(folder);
  return decode_manifest(read_metadata(run, key), run.locate(key));
}

}  // namespace stint::detail
