#pragma once

#include <fmt/core.h>

#include <array>
#include <bit>
#include <optional>
#include <string>

#include <stint/store/detail/encryption/key_record.hpp>

namespace stint::detail {

/// The most plain bytes under one tag. It is part of the format.
inline constexpr std::size_t cipher_chunk = std::size_t{64} << 10U;

/// The numbers are part of the format.
enum class object_kind : std::uint32_t { sealed = 1, log = 2 };  // NOLINT(performance-enum-size)

/// The first bytes of every encrypted object, as they are stored. They are public, and untrusted
/// until authenticated.
struct stored_header {
  std::array<char, 8> magic{};
  std::uint16_t format = 0;
  std::uint16_t inverted_format = 0;  ///< Tells damage from a later format.
  object_kind kind = object_kind::sealed;
  std::uint64_t length = 0;
  std::array<char, key_id_bytes> key_id{};
  std::array<std::byte, 24> salt{};
  std::array<std::byte, tag_bytes> tag{};

  bool operator==(const stored_header&) const = default;
};

/// A header as it was read from an object, which may be too short for it.
struct object_header : stored_header {
  static constexpr std::size_t size = 80;
  static constexpr std::array<char, 8> own_magic{'s', 't', 'i', 'n', 't', 'e', 'n', 'c'};

  std::size_t present = size;

  static std::optional<object_header> read(const any_store& from, const std::string& key) {
    std::array<std::byte, size> bytes{};
    const auto got = from.read(key, 0, bytes);
    if (!got) return std::nullopt;
    return object_header{std::bit_cast<stored_header>(bytes), *got};
  }

  bool operator==(const object_header&) const = default;
  auto bytes() const { return std::bit_cast<std::array<std::byte, size>, stored_header>(*this); }
  std::string id_of_key() const { return {key_id.begin(), key_id.end()}; }

  void require_readable(const std::string& place) const {
    if (present < size) throw damage_error{place + " is truncated in its header"};
    if ((format ^ inverted_format) != 0xFFFF) throw damage_error{place + " has an altered header"};
    require_encryption_format(format, place);
  }
};

/// An object's authenticated header, and the key derived from it. A random salt gives each version
/// of each object its own key, so writers need not agree on nonces, and no chunk fits elsewhere.
class envelope {
 public:
  static envelope make(const data_key& parent, const std::string& name, object_kind kind,
                       std::uint64_t length) {
    object_header header{
        {object_header::own_magic, encryption_format, 0xFFFF ^ encryption_format, kind, length}};
    parent.id.copy(header.key_id.data(), key_id_bytes);
    randomize(header.salt);
    envelope made{parent, name, header};
    made.cipher().seal(header_nonce, {}, made.header_.tag);
    return made;
  }

  static envelope open(const data_key& parent, const std::string& name, const object_header& header,
                       const std::string& place) {
    if (header.id_of_key() != parent.id) {
      throw damage_error{
          place +
          " names another data key than its folder's: it was altered, or belongs to another "
          "checkpoint or run"};
    }
    envelope opened{parent, name, header};
    if (opened.cipher().open(header_nonce, header.tag, {})) return opened;
    throw damage_error{place + " has an altered header, or was written under another name"};
  }

  const object_header& header() const { return header_; }
  gcm cipher() const { return gcm{key_}; }

 private:
  static constexpr auto header_nonce =
      std::bit_cast<std::array<std::byte, nonce_bytes>>(std::array{~0U, ~0U, ~0U});

  envelope(const data_key& parent, const std::string& name, const object_header& header)
      : header_{header},
        key_{derive(
            parent.key,
            fmt::format("object:{}{}",
                        text_of(header.bytes()).substr(0, offsetof(stored_header, tag)), name))} {}

  object_header header_;
  secret key_;
};

}  // namespace stint::detail
