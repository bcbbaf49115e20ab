#pragma once

#include <fmt/core.h>

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include <stint/checkpoint/detail/format/names.hpp>
#include <stint/core/detail/hash.hpp>
#include <stint/core/detail/json.hpp>
#include <stint/store/store.hpp>

// What manifests and indexes have in common, in every format version: they begin with a JSON object
// whose first member is the checksum of all the bytes after it.
namespace stint::detail {

/// The format's checksum: XXH3-64, spelled as `xxhsum -H3` prints it.
inline std::string checksum(std::span<const std::byte> bytes) {
  return fmt::format("{:016x}", hash_of(bytes));
}

inline std::string checksum_prefix(std::string_view covered) {
  return fmt::format(R"({{"xxh3":"{}",)", checksum(bytes_of(covered)));
}

inline constexpr std::size_t checksum_prefix_bytes = 27;

/// Fills in the checksum, for which `text` begins with room.
inline std::string with_checksum(std::string text) {
  const auto prefix = checksum_prefix(std::string_view{text}.substr(checksum_prefix_bytes));
  return std::move(text.replace(0, prefix.size(), prefix));
}

/// Room for the checksum, and then the object as a line.
inline std::string first_line_for(const json& object) {
  return std::string(checksum_prefix_bytes, ' ').append(to_line(object), 1).append("\n");
}

/// Calls `decode` if the checksum matches. Whatever goes wrong is a `damage_error` with the path.
template <class Decode>
auto decode_checked(const std::string& text, const std::string& path, Decode decode) {
  refuse_ciphertext(text, path);
  try {
    if (text.size() < checksum_prefix_bytes ||
        !text.starts_with(checksum_prefix(std::string_view{text}.substr(checksum_prefix_bytes)))) {
      throw damage_error{"it does not match its checksum"};
    }
    return decode();
  } catch (const std::exception& problem) {
    throw damage_error{fmt::format("{} is damaged: {}", path, problem.what())};
  }
}

/// Format 1 lists every piece, and so needs this much for ten million.
inline constexpr std::uint64_t max_manifest_bytes = std::uint64_t{4} << 30U;

/// A manifest or an index. Throws `damage_error` if it is missing or past the limit.
inline std::string read_metadata(const any_store& run, const std::string& key) {
  const auto size = run.size(key);
  if (size > max_manifest_bytes) {
    throw damage_error{fmt::format("{} is damaged: it has {} bytes, and the limit is {}",
                                   run.locate(key), *size, max_manifest_bytes)};
  }
  std::string text(size.value_or(0), '\0');
  const auto got = size ? run.read(key, 0, std::as_writable_bytes(std::span{text})) : std::nullopt;
  if (!got) throw damage_error{run.locate(key) + " is missing"};
  text.resize(*got);
  return text;
}

}  // namespace stint::detail
