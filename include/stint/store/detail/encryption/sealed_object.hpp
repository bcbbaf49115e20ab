#pragma once

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <string>

#include <stint/store/detail/bytes.hpp>
#include <stint/store/detail/encryption/caches.hpp>
#include <stint/store/detail/encryption/envelope.hpp>

// The format of an encrypted object that is written whole: a header, then chunk N under nonce N.
namespace stint::detail::sealed_object {

inline constexpr std::size_t stride = cipher_chunk + tag_bytes;

constexpr std::uint64_t chunks_in(std::uint64_t length) {
  return (length + cipher_chunk - 1) / cipher_chunk;
}

constexpr std::uint64_t stored_size(std::uint64_t length) {
  return object_header::size + length + chunks_in(length) * tag_bytes;
}

constexpr std::uint64_t start_of(std::uint64_t chunk) {
  return object_header::size + chunk * stride;
}

inline std::array<std::byte, nonce_bytes> nonce_of(std::uint64_t chunk) {
  std::array<std::byte, nonce_bytes> nonce{};
  field{0, 8}.set(nonce, chunk);
  return nonce;
}

/// Fills `into` with the stored form of `plain` from `offset` on.
inline void produce(const envelope& object, std::span<const std::byte> plain, const arrival& await,
                    std::uint64_t offset, std::span<std::byte> into) {
  copy_overlap(object.header().bytes(), 0, into, offset);
  auto cipher = object.cipher();
  const auto end = offset + into.size();
  const auto first = (std::max(offset, start_of(0)) - start_of(0)) / stride;
  for (auto chunk = first; chunk < chunks_in(plain.size()) && start_of(chunk) < end; ++chunk) {
    const auto at = chunk * cipher_chunk;
    const auto part = plain.subspan(at, std::min(cipher_chunk, plain.size() - at));
    if (await) await(at + part.size());
    if (start_of(chunk) >= offset && start_of(chunk) + part.size() + tag_bytes <= end) {
      cipher.seal(nonce_of(chunk), part, into.subspan(start_of(chunk) - offset));
    } else {
      byte_string whole(part.size() + tag_bytes);
      cipher.seal(nonce_of(chunk), part, whole);
      copy_overlap(whole, start_of(chunk), into, offset);
    }
  }
}

inline void require_size(const envelope& object, std::uint64_t found, const std::string& place) {
  const auto expected = stored_size(object.header().length);
  if (found == expected) return;
  throw damage_error{fmt::format("{} is {}: {} bytes were written, and it has {}", place,
                                 found < expected ? "truncated" : "extended", expected, found)};
}

/// Reads the stored form of the chunks from `first` up to `end` into `buffer`. Empty if the object
/// has gone. The request is for whole sectors, which a disk gives in one transfer, and for one byte
/// beyond the last chunk, which shows an object that was extended.
inline std::span<const std::byte> fetch(const any_store& inner, const std::string& key,
                                        std::uint64_t object_bytes, std::uint64_t first,
                                        std::uint64_t end, std::byte* buffer) {
  const auto from = start_of(first) / sector * sector;
  const auto size = std::min(start_of(end), object_bytes) - from;
  const auto got = inner.read(key, from, {buffer, size + 1 + to_next_sector(size + 1)});
  if (!got) return {};
  if (*got < size || from + *got > object_bytes) {
    throw damage_error{fmt::format("{} is {}: {} bytes were written", inner.locate(key),
                                   *got < size ? "truncated" : "extended", object_bytes)};
  }
  return std::span{buffer, size}.subspan(start_of(first) - from);
}

/// Decrypts a range, which must lie within the object. False if the object has gone.
inline bool read(const any_store& inner, const std::string& key, const envelope& object,
                 buffer_pool& buffers, std::uint64_t offset, std::span<std::byte> into) {
  constexpr std::uint64_t chunks_at_once = (buffer_pool::capacity - 2 * sector) / stride;
  if (into.empty()) return true;
  const auto buffer = buffers.borrow();
  auto cipher = object.cipher();
  const auto end = chunks_in(offset + into.size());
  std::span<const std::byte> stored;
  for (auto chunk = offset / cipher_chunk; chunk < end; ++chunk) {
    if (stored.empty()) {
      stored = fetch(inner, key, stored_size(object.header().length), chunk,
                     std::min(end, chunk + chunks_at_once), buffer.get());
      if (stored.empty()) return false;
    }
    const auto sealed = stored.first(std::min(stride, stored.size()));
    stored = stored.subspan(sealed.size());
    const auto at = chunk * cipher_chunk;
    const auto size = sealed.size() - tag_bytes;
    const bool is_inside = at >= offset && at + size <= offset + into.size();
    byte_string edge(is_inside ? 0 : size);
    if (!cipher.open(nonce_of(chunk), sealed, is_inside ? into.subspan(at - offset, size) : edge)) {
      throw damage_error{fmt::format(
          "{} fails authentication in chunk {}, at byte {}: it was altered, or swapped for another",
          inner.locate(key), chunk, start_of(chunk))};
    }
    copy_overlap(edge, at, into, offset);
  }
  return true;
}

}  // namespace stint::detail::sealed_object
