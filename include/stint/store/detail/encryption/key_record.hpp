#pragma once

#include <fmt/core.h>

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

  key_wrapper(method by, std::string called) : how{by}, name{std::move(called)} {}
  virtual ~key_wrapper() = default;
  virtual std::string wrap(const secret& key) const = 0;
  /// Nothing if another key wrapped it.
  virtual std::optional<secret> unwrap(std::span<const std::byte> wrapped) const = 0;

  method how;
  std::string name;  ///< For messages.
};

/// The random key from which the keys of one folder's objects are derived.
struct data_key {
  data_key(secret material, const std::string& folder)
      : key{std::move(material)},
        id{text_of(derive(key, "id:" + folder).bytes()).substr(0, key_id_bytes)} {}

  secret key;
  /// Not secret. The id proves that an unwrapped key is the right one, and ties it to its folder.
  std::string id;
};

/// A wrapped data key as it is stored. Its checksum tells damage from a wrong wrapping key.
struct key_record {
  key_wrapper::method how = key_wrapper::method::file;
  std::string id{};
  std::string folder{};
  std::string wrapped{};

  static constexpr std::size_t longest = 1U << 16U;

  std::string encode() const {
    std::string record(id_field.offset, '\0');
    const auto bytes = std::as_writable_bytes(std::span{record});
    magic_field.set(bytes, magic);
    format_field.set(bytes, encryption_format);
    method_field.set(bytes, static_cast<std::uint64_t>(how));
    folder_size_field.set(bytes, folder.size());
    record += id + folder + wrapped;
    return record + digest_of(EVP_sha256(), record);
  }

  static key_record decode(std::span<const std::byte> bytes, const std::string& place) {
    const auto require = [&](bool holds) {
      if (!holds)
        throw damage_error{fmt::format("the data key {} does not match its checksum", place)};
    };
    require(bytes.size() >= format_field.end() + checksum_bytes);
    const auto body = text_of(bytes.first(bytes.size() - checksum_bytes));
    require(body.starts_with(magic) && text_of(bytes).ends_with(digest_of(EVP_sha256(), body)));
    require_encryption_format(format_field.number_in(bytes), place);
    const field folder_field{id_field.end(), folder_size_field.number_in(bytes)};
    require(body.size() >= folder_field.end());
    return {static_cast<key_wrapper::method>(method_field.number_in(bytes)),
            id_field.text_in(bytes), folder_field.text_in(bytes),
            std::string{body.substr(folder_field.end())}};
  }

 private:
  static constexpr std::size_t checksum_bytes = 32;
  static constexpr std::string_view magic = "stintkey";
  static constexpr field magic_field{0, 8};
  static constexpr field format_field{8, 2};
  static constexpr field method_field{10, 1};
  static constexpr field folder_size_field{11, 2};
  static constexpr field id_field{13, key_id_bytes};
};

}  // namespace stint::detail
