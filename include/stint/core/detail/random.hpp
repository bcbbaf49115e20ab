#pragma once

#include <sys/random.h>

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>

#include <stint/core/detail/posix.hpp>

// Random tokens, and bytes as hexadecimal text.
namespace stint::detail {

inline std::string to_hex(std::span<const std::byte> bytes) {
  std::string text;
  for (const auto byte : bytes) {
    text += "0123456789abcdef"[std::to_integer<unsigned>(byte) / 16];
    text += "0123456789abcdef"[std::to_integer<unsigned>(byte) % 16];
  }
  return text;
}

inline void from_hex(const std::string& text, std::span<std::byte> bytes) {
  for (std::size_t i = 0; i < bytes.size(); ++i) {
    bytes[i] = static_cast<std::byte>(std::stoi(text.substr(2 * i, 2), nullptr, 16));
  }
}

/// Bits from the kernel's generator, which are good enough for secrets.
inline std::uint64_t random_bits() {
  std::uint64_t bits = 0;
  if (::getentropy(&bits, sizeof bits) != 0) throw error{"no randomness: " + errno_text()};
  return bits;
}

/// Sixteen hexadecimal digits.
inline std::string random_token() {
  const auto bits = random_bits();
  return to_hex(std::as_bytes(std::span{&bits, 1}));
}

}  // namespace stint::detail
