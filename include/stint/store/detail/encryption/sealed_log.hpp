#pragma once

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <bit>
#include <string>

#include <stint/store/detail/encryption/envelope.hpp>

// The format of an encrypted object that is appended to: a header, then records that are bound to
// their offset. A failed append may be retried with other bytes there, so nonces are random.
namespace stint::detail::sealed_log {

inline constexpr field length_field{0, 4};
inline constexpr field inverted_length_field{4, 4};
inline constexpr field nonce_field{8, nonce_bytes};
inline constexpr std::size_t overhead = nonce_field.end() + tag_bytes;

/// Where the last whole record ends.
struct extent {
  std::uint64_t plain = 0;
  std::uint64_t stored = object_header::size;
};

inline auto associated_data(std::uint64_t plain_offset) {
  return std::bit_cast<std::array<std::byte, 8>>(plain_offset);
}

/// Adds to `out` the records that hold `plain` at that offset.
inline void add_records(const envelope& log, std::uint64_t offset, std::span<const std::byte> plain,
                        byte_string& out) {
  auto cipher = log.cipher();
  for (std::size_t at = 0; at < plain.size(); at += cipher_chunk) {
    const auto part = plain.subspan(at, std::min(cipher_chunk, plain.size() - at));
    out.resize(out.size() + overhead + part.size());
    const auto record = std::span{out}.last(overhead + part.size());
    length_field.set(record, part.size());
    inverted_length_field.set(record, ~part.size());
    const auto nonce = record.subspan<nonce_field.offset, nonce_bytes>();
    randomize(nonce);
    cipher.seal(nonce, part, record.subspan(nonce_field.end()), associated_data(offset + at));
  }
}

/// Reads a log from its start. A last record that is cut short, or zeros in its place, belongs to
/// an append that is under way or was lost, and is left out.
class reader {
 public:
  reader(const any_store& inner, const std::string& key, const envelope& log)
      : inner_{&inner}, key_{&key}, cipher_{log.cipher()} {}

  /// Fills as much of `into` as the log has from `offset` on.
  extent read(std::uint64_t offset, std::span<std::byte> into) {
    extent end;
    extent last;
    for (auto record = record_at(end.stored); !record.empty(); record = record_at(end.stored)) {
      const auto length = record.size() - overhead;
      if (end.plain + length > offset && end.plain - std::min(end.plain, offset) < into.size()) {
        copy_overlap(open(record, end), end.plain, into, offset);
      }
      last = end;
      end = {end.plain + length, end.stored + record.size()};
    }
    // The last record vouches for the lengths of all before it.
    if (end.plain > 0) open(record_at(last.stored), last);
    return end;
  }

 private:
  static constexpr std::size_t window_bytes = std::size_t{1} << 20U;

  /// The stored bytes at an offset, read through a window. Fewer than `count` at the end.
  std::span<const std::byte> bytes_at(std::uint64_t at, std::size_t count) {
    if (at < window_start_ || at + count > window_start_ + window_.size()) {
      window_.resize(window_bytes);
      window_.resize(inner_->read(*key_, at, window_).value_or(0));
      window_start_ = at;
    }
    const auto rest = std::span{window_}.subspan(at - window_start_);
    return rest.first(std::min(count, rest.size()));
  }

  /// The stored record that starts there. Empty at the end of the log.
  std::span<const std::byte> record_at(std::uint64_t at) {
    const auto start = bytes_at(at, inverted_length_field.end());
    if (start.size() < inverted_length_field.end()) return {};
    const auto length = length_field.number_in(start);
    if ((length ^ inverted_length_field.number_in(start)) != 0xFFFFFFFFU || length == 0 ||
        length > cipher_chunk) {
      if (only_zeros_from(at)) return {};
      fail_at(at);
    }
    const auto record = bytes_at(at, overhead + length);
    return record.size() == overhead + length ? record : record.first(0);
  }

  bool only_zeros_from(std::uint64_t at) {
    for (;; at += window_bytes) {
      const auto bytes = bytes_at(at, window_bytes);
      if (text_of(bytes).find_first_not_of('\0') != std::string_view::npos) return false;
      if (bytes.size() < window_bytes) return true;
    }
  }

  std::span<const std::byte> open(std::span<const std::byte> record, extent start) {
    if (record.empty()) fail_at(start.stored);
    plain_.resize(record.size() - overhead);
    if (!cipher_.open(record.subspan<nonce_field.offset, nonce_bytes>(),
                      record.subspan(nonce_field.end()), plain_, associated_data(start.plain))) {
      fail_at(start.stored);
    }
    return plain_;
  }

  [[noreturn]] void fail_at(std::uint64_t at) const {
    throw damage_error{fmt::format(
        "{} fails authentication in the record at byte {}: it was altered, or swapped for another",
        inner_->locate(*key_), at)};
  }

  const any_store* inner_;
  const std::string* key_;
  gcm cipher_;
  byte_string window_;
  std::uint64_t window_start_ = 0;
  byte_string plain_;
};

}  // namespace stint::detail::sealed_log
