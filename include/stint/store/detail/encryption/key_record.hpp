#pragma once

#include <fmt/core.h>

#include <algorithm>
#include <functional>
#include <optional>
#include <string>
#include <string_view>

#include <stint/store/detail/bytes.hpp>
#include <stint/store/detail/encryption/cipher.hpp>
#include <stint/store/store.hpp>

namespace stint::detail {

inline constexpr std::uint64_t encryption_format = 1;
inline constexpr std::size_t key_id_bytes = 16;

inline void require_encryption_format(std::uint64_t found, const std::string& place) {
  if (found == encryption_format) return;
  throw config_error{fmt::format(
      "{} is in encryption format {}, and this release reads format {}; use a newer one", place,
      found, encryption_format)};
}

/// A key file or command: turns a data key into storable bytes, and back. Any thread may call.
struct key_wrapper {
  /// The numbers are part of the format.
  enum class method : std::uint8_t { file = 1, command = 2 };

  method how;
  std::string name;  ///< For messages.
  std::function<byte_string(const secret& key)> wrap;
  /// Nothing if another key wrapped it.
  std::function<std::optional<secret>(std::span<const std::byte> wrapped)> unwrap;
};

/// The random key from which the keys of one folder's objects are derived.
struct data_key {
  data_key(secret material, const std::string& folder)
      : key{std::move(material)},
        id{field{0, key_id_bytes}.text_in(
            derive(key, bytes_of(fmt::format("id:{}", folder))).bytes())} {}

  secret key;
  /// Not secret. The id proves that an unwrapped key is the right one, and ties it to its folder.
  std::string id;
};

/// A wrapped data key as it is stored. Its checksum tells damage from a wrong wrapping key.
struct key_record {
  key_wrapper::method how = key_wrapper::method::file;
  std::string id{};
  std::string folder{};
  byte_string wrapped{};

  static constexpr std::size_t longest = 1U << 16U;

  byte_string encode() const {
    byte_string bytes(id_field.end() + folder.size());
    magic_field.set(bytes, magic);
    format_field.set(bytes, encryption_format);
    method_field.set(bytes, static_cast<std::uint64_t>(how));
    folder_size_field.set(bytes, folder.size());
    id_field.set(bytes, id);
    field{id_field.end(), folder.size()}.set(bytes, folder);
    bytes.insert(bytes.end(), wrapped.begin(), wrapped.end());
    const auto digest = sha256(bytes);
    bytes.insert(bytes.end(), digest.begin(), digest.end());
    return bytes;
  }

  static key_record decode(std::span<const std::byte> bytes, const std::string& place) {
    const auto damage = [&] {
      return damage_error{fmt::format("the data key {} does not match its checksum", place)};
    };
    if (bytes.size() < format_field.end() + SHA256_DIGEST_LENGTH) throw damage();
    const auto body = bytes.first(bytes.size() - SHA256_DIGEST_LENGTH);
    if (magic_field.text_in(body) != magic ||
        !std::ranges::equal(sha256(body), bytes.subspan(body.size()))) {
      throw damage();
    }
    require_encryption_format(format_field.number_in(body), place);
    if (body.size() < id_field.end()) throw damage();
    const field folder_field{id_field.end(), folder_size_field.number_in(body)};
    if (body.size() < folder_field.end()) throw damage();
    const auto rest = body.subspan(folder_field.end());
    return {static_cast<key_wrapper::method>(method_field.number_in(body)), id_field.text_in(body),
            folder_field.text_in(body), byte_string(rest.begin(), rest.end())};
  }

 private:
  static constexpr std::string_view magic = "stintkey";
  static constexpr field magic_field{0, 8};
  static constexpr field format_field{8, 2};
  static constexpr field method_field{10, 1};
  static constexpr field folder_size_field{11, 2};
  static constexpr field id_field{13, key_id_bytes};
};

}  // namespace stint::detail
