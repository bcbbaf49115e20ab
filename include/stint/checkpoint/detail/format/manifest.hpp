#pragma once

#include <fmt/core.h>

#include <cstdint>
#include <string>
#include <vector>

#include <stint/checkpoint/detail/format/names.hpp>
#include <stint/checkpoint/detail/load/restore_plan.hpp>
#include <stint/core/detail/hash.hpp>
#include <stint/core/detail/json.hpp>
#include <stint/core/fingerprint.hpp>
#include <stint/core/version.hpp>
#include <stint/store/store.hpp>

// A checkpoint's manifest.json: where each piece of each tensor is stored, and its checksums.
namespace stint::detail {

inline constexpr int checkpoint_format = 1;

/// The format's checksum: XXH3-64, spelled as `xxhsum -H3` prints it.
inline std::string checksum(std::span<const std::byte> bytes) {
  return fmt::format("{:016x}", hash_of(bytes));
}

struct stored_piece : piece {
  std::uint64_t file_offset = 0;
  std::vector<std::string> checksums{};
};

struct stored_file {
  std::string name{};
  std::uint64_t bytes = 0;
  std::uint64_t header_bytes = 0;
  std::string header_checksum{};
  std::vector<stored_piece> pieces{};
};

/// Describes a checkpoint or, as a rank's receipt, only that rank's files. `docs/checkpoints.md`
/// has the format.
struct manifest {
  version at{};
  int ranks = 0;
  std::vector<stored_file> files{};
  fingerprint identity{};
  fingerprint settings{};  ///< The live fingerprint.
  fingerprint data_order{};
  int format = checkpoint_format;
};

template <class Io>
void fields(Io io, stored_piece& part) {
  fields(io, static_cast<piece&>(part));
  io("file_offset", part.file_offset);
  io("xxh3", part.checksums);
}

template <class Io>
void fields(Io io, stored_file& file) {
  io("name", file.name);
  io("bytes", file.bytes);
  io("header_bytes", file.header_bytes);
  io("header_xxh3", file.header_checksum);
  io("pieces", file.pieces);
}

template <class Io>
void fields(Io io, manifest& whole) {
  io("format", whole.format);
  if (whole.format != checkpoint_format) return;
  io("generation", whole.at.generation);
  io("step", whole.at.step);
  io("ranks", whole.ranks);
  io("fingerprint", whole.identity);
  io("live_fingerprint", whole.settings);
  io.if_present("data_order", whole.data_order);
  io("files", whole.files);
}

/// The checksum comes first and covers the raw bytes after it, in every format version.
inline std::string checksum_prefix(std::string_view covered) {
  return fmt::format(R"({{"xxh3":"{}",)", checksum(bytes_of(covered)));
}

inline std::string encode_manifest(const manifest& whole) {
  const auto covered = write_json(whole).substr(1) + "\n";
  return checksum_prefix(covered) + covered;
}

inline void require_consistent(const stored_file& file) {
  require_plain_name(file.name);
  auto offset = file.header_bytes;
  for (const auto& each : file.pieces) {
    if (!is_valid_shape(each.shape) || !fits(each.region, each.shape) ||
        each.file_offset != offset || offset > file.bytes || each.bytes() > file.bytes - offset ||
        each.checksums.size() != chunks_in(each.bytes())) {
      throw damage_error{"its entry for tensor '" + each.name + "' is impossible"};
    }
    offset += each.bytes();
  }
  if (offset != file.bytes) throw damage_error{"the pieces of " + file.name + " do not fill it"};
}

/// Throws `damage_error`, or `config_error` for a format that this release does not know.
inline manifest decode_manifest(const std::string& text, const std::string& path) {
  refuse_ciphertext(text, path);
  manifest whole;
  try {
    const auto prefix_bytes = checksum_prefix("").size();
    if (text.size() < prefix_bytes ||
        !text.starts_with(checksum_prefix(std::string_view{text}.substr(prefix_bytes)))) {
      throw damage_error{"it does not match its checksum"};
    }
    whole = read_json<manifest>(text);
    for (const auto& file : whole.files) require_consistent(file);
  } catch (const std::exception& problem) {
    throw damage_error{fmt::format("{} is damaged: {}", path, problem.what())};
  }
  if (whole.format == checkpoint_format) return whole;
  throw config_error{fmt::format("{} has format version {}, but this release reads only {}", path,
                                 whole.format, checkpoint_format)};
}

}  // namespace stint::detail
