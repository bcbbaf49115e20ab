#pragma once

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <string>

#include <stint/store/detail/encryption/envelope.hpp>
#include <stint/store/detail/landing_pool.hpp>
#include <stint/store/detail/sectors.hpp>

// An object that is written whole: its header, then chunks with their tags. Chunk N has nonce N.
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
  copy_overlap(object.header().bytes, 0, into, offset);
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
  const auto expected = stored_size(object.header().length());
  if (found == expected) return;
  throw damage_error{fmt::format("{} is {}: {} bytes were written, and it has {}", place,
                                 found < expected ? "truncated" : "extended", expected, found)};
}

class reader {
 public:
  reader(const any_store& inner, const std::string& key, const envelope& object,
         landing_pool& landings)
      : inner_{&inner},
        key_{&key},
        landing_{landings},
        length_{object.header().length()},
        cipher_{object.cipher()} {}

  /// False if the object has gone. `into` must lie within it.
  bool read(std::uint64_t offset, std::span<std::byte> into) {
    if (into.empty()) return true;
    const auto first = offset / cipher_chunk;
    const auto end = chunks_in(offset + into.size());
    for (auto chunk = first; chunk < end;) {
      auto stored = fetch(chunk, std::min(end, chunk + chunks_at_once));
      if (stored.empty()) return false;
      for (; !stored.empty(); ++chunk) {
        const auto sealed = stored.first(std::min(stride, stored.size()));
        open(chunk, sealed, offset, into);
        stored = stored.subspan(sealed.size());
      }
    }
    return true;
  }

 private:
  static constexpr std::uint64_t chunks_at_once = (landing_pool::capacity - 2 * sector) / stride;

  /// Empty if the object has gone. It asks for whole sectors, which a disk gives in one transfer,
  /// and for a byte beyond the last chunk, which must not exist.
  std::span<const std::byte> fetch(std::uint64_t first, std::uint64_t end) const {
    const auto from = start_of(first) / sector * sector;
    const auto size = std::min(start_of(end), stored_size(length_)) - from;
    const auto landing = landing_.bytes().first(size + 1 + to_next_sector(size + 1));
    const auto got = inner_->read(*key_, from, landing);
    if (!got) return {};
    if (*got < size || from + *got > stored_size(length_)) {
      throw damage_error{fmt::format("{} is {}: {} bytes were written", inner_->locate(*key_),
                                     *got < size ? "truncated" : "extended", stored_size(length_))};
    }
    return landing.first(size).subspan(start_of(first) - from);
  }

  void open(std::uint64_t chunk, std::span<const std::byte> sealed, std::uint64_t offset,
            std::span<std::byte> into) {
    const auto at = chunk * cipher_chunk;
    const auto size = sealed.size() - tag_bytes;
    const bool is_inside = at >= offset && at + size <= offset + into.size();
    byte_string edge(is_inside ? 0 : size);
    if (!cipher_.open(nonce_of(chunk), sealed,
                      is_inside ? into.subspan(at - offset, size) : edge)) {
      throw damage_error{fmt::format(
          "{} fails authentication in chunk {}, at byte {}: it was altered, or swapped for another",
          inner_->locate(*key_), chunk, start_of(chunk))};
    }
    copy_overlap(edge, at, into, offset);
  }

  const any_store* inner_;
  const std::string* key_;
  landing_pool::loan landing_;
  std::uint64_t length_;
  gcm cipher_;
};

}  // namespace stint::detail::sealed_object
