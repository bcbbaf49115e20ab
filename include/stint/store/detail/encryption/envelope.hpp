#pragma once

#include <fmt/core.h>

#include <array>
#include <optional>
#include <string>
#include <string_view>

#include <stint/store/detail/encryption/key_record.hpp>

namespace stint::detail {

/// The most plain bytes under one tag. It is part of the format.
inline constexpr std::size_t cipher_chunk = std::size_t{64} << 10U;

/// The numbers are part of the format.
enum class object_kind : std::uint8_t { sealed = 1, log = 2 };

/// The first bytes of every encrypted object. They are public, and untrusted until authenticated.
struct object_header {
  static constexpr std::string_view magic = "stintenc";
  static constexpr field magic_field{0, 8};
  static constexpr field format_field{8, 2};
  static constexpr field inverted_format_field{10, 2};  ///< Tells damage from a later format.
  static constexpr field kind_field{12, 4};
  static constexpr field length_field{16, 8};
  static constexpr field key_id_field{24, key_id_bytes};
  static constexpr field salt_field{40, 24};
  static constexpr field tag_field{64, tag_bytes};
  static constexpr std::size_t size = tag_field.end();

  std::array<std::byte, size> bytes{};
  std::size_t present = size;  ///< Less if the object ends early.

  static std::optional<object_header> read(const any_store& from, const std::string& key) {
    object_header header;
    const auto got = from.read(key, 0, header.bytes);
    if (!got) return std::nullopt;
    header.present = *got;
    return header;
  }

  bool operator==(const object_header&) const = default;

  bool has_magic() const { return magic_field.text_in(bytes) == magic; }
  bool is_log() const {
    return kind_field.number_in(bytes) == static_cast<std::uint64_t>(object_kind::log);
  }
  std::uint64_t length() const { return length_field.number_in(bytes); }
  std::string key_id() const { return key_id_field.text_in(bytes); }

  void require_readable(const std::string& place) const {
    if (present < size) throw damage_error{fmt::format("{} is truncated in its header", place)};
    const auto format = format_field.number_in(bytes);
    if ((format ^ inverted_format_field.number_in(bytes)) != 0xFFFFU) {
      throw damage_error{fmt::format("{} has an altered header", place)};
    }
    require_encryption_format(format, place);
  }
};

/// An object's authenticated header, and the key derived from it. A random salt gives each version
/// of each object its own key, so writers need not agree on nonces, and no chunk fits elsewhere.
class envelope {
 public:
  static envelope make(const data_key& parent, const std::string& name, object_kind kind,
                       std::uint64_t length) {
    using fields = object_header;
    object_header header;
    const std::span bytes{header.bytes};
    fields::magic_field.set(bytes, fields::magic);
    fields::format_field.set(bytes, encryption_format);
    fields::inverted_format_field.set(bytes, ~encryption_format);
    fields::kind_field.set(bytes, static_cast<std::uint64_t>(kind));
    fields::length_field.set(bytes, length);
    fields::key_id_field.set(bytes, parent.id);
    randomize(bytes.subspan(fields::salt_field.offset, fields::salt_field.size));
    envelope made{parent, name, header};
    made.cipher().seal(header_nonce(), {}, std::span{made.header_.bytes}.last(tag_bytes));
    return made;
  }

  static envelope open(const data_key& parent, const std::string& name, const object_header& header,
                       const std::string& place) {
    if (header.key_id() != parent.id) {
      throw damage_error{fmt::format(
          "{} names another data key than its folder's: it was altered, or belongs to another "
          "checkpoint or run",
          place)};
    }
    envelope opened{parent, name, header};
    if (!opened.cipher().open(header_nonce(), std::span{header.bytes}.last(tag_bytes), {})) {
      throw damage_error{
          fmt::format("{} has an altered header, or was written under another name", place)};
    }
    return opened;
  }

  const object_header& header() const { return header_; }
  gcm cipher() const { return gcm{key_}; }

 private:
  envelope(const data_key& parent, const std::string& name, const object_header& header)
      : header_{header},
        key_{derive(parent.key,
                    bytes_of(fmt::format(
                        "object:{}{}",
                        field{0, object_header::tag_field.offset}.text_in(header.bytes), name)))} {}

  static std::array<std::byte, nonce_bytes> header_nonce() {
    std::array<std::byte, nonce_bytes> ones{};
    ones.fill(std::byte{0xFF});
    return ones;
  }

  object_header header_;
  secret key_;
};

}  // namespace stint::detail
