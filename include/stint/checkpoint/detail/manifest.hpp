#pragma once

#include <fmt/core.h>

#include <cstdint>
#include <string>
#include <vector>

#include <stint/checkpoint/detail/checksum.hpp>
#include <stint/core/detail/json.hpp>
#include <stint/core/version.hpp>
#include <stint/store/store.hpp>

namespace stint::detail {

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

/// Describes a checkpoint or, as a receipt, one rank's files. `docs/checkpoints.md` has the format.
struct manifest {
  static constexpr int format = 1;

  version at{};
  int ranks = 0;
  std::vector<stored_file> files{};

  std::string encode() const {
    json body;
    body["format"] = format;
    body["generation"] = at.generation;
    body["step"] = at.step;
    body["ranks"] = ranks;
    auto& listed = body["files"] = json::array();
    for (const auto& file : files) listed.push_back(encode(file));
    const auto covered = to_line(body).substr(1) + "\n";
    return envelope_for(covered) + covered;
  }

  /// Throws `damage_error`, or `config_error` for a format that this release does not know.
  static manifest decode(const std::string& text, const std::string& path) try {
    const auto envelope_bytes = envelope_for("").size();
    if (text.size() < envelope_bytes ||
        !text.starts_with(envelope_for(std::string_view{text}.substr(envelope_bytes)))) {
      throw damage_error{"it does not match its checksum"};
    }
    const auto body = json::parse(text);
    if (const int found = body.at("format"); found != format) {
      throw config_error{fmt::format("{} has format version {}, but this release reads only {}",
                                     path, found, format)};
    }
    manifest result{{body.at("generation"), body.at("step")}, body.at("ranks")};
    for (const auto& file : body.at("files")) result.files.push_back(decode_file(file));
    return result;
  } catch (const config_error&) {
    throw;
  } catch (const std::exception& problem) {
    throw damage_error{fmt::format("{} is damaged: {}", path, problem.what())};
  }

 private:
  /// The checksum comes first and covers the raw bytes after it, in every format version.
  static std::string envelope_for(std::string_view covered) {
    return fmt::format(R"({{"xxh3":"{}",)", checksum(bytes_of(covered)));
  }

  static json encode(const stored_file& file) {
    json out;
    out["name"] = file.name;
    out["bytes"] = file.bytes;
    out["header_bytes"] = file.header_bytes;
    out["header_xxh3"] = file.header_checksum;
    for (const auto& each : file.pieces) {
      json entry = static_cast<const piece&>(each);
      entry["xxh3"] = each.checksums;
      out["pieces"].push_back(std::move(entry));
    }
    return out;
  }

  static stored_file decode_file(const json& in) {
    stored_file file{in.at("name"), in.at("bytes"), in.at("header_bytes"), in.at("header_xxh3")};
    if (file.name.find('/') != std::string::npos || file.name.starts_with('.')) {
      throw damage_error{"it names a file outside its folder"};
    }
    auto offset = file.header_bytes;
    for (const auto& entry : in.at("pieces")) {
      auto& next = file.pieces.emplace_back(stored_piece{entry.get<piece>(), offset});
      entry.at("xxh3").get_to(next.checksums);
      if (next.checksums.size() != chunks_in(next.bytes())) {
        throw damage_error{"tensor '" + next.name + "' has the wrong number of checksums"};
      }
      offset += next.bytes();
    }
    if (offset != file.bytes) throw damage_error{"the pieces of " + file.name + " do not fill it"};
    return file;
  }
};

}  // namespace stint::detail
