#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <span>
#include <string>

#include <stint/checkpoint/detail/format/names.hpp>
#include <stint/core/dtype.hpp>

// Finds infinities and NaNs in a save, so that retention keeps a checkpoint from before a
// divergence.
namespace stint::detail {

/// The file in which a rank names a saved tensor that is not finite.
inline std::string not_finite_note_key(version at) {
  return key_below(checkpoint_key(at), "not-finite.txt");
}

/// Whether an element has all bits of its exponent set. It looks at eight bytes at a time: adding
/// one to such an exponent carries into the sign's place.
inline bool has_non_finite(dtype type, std::span<const std::byte> bytes) {
  if (type == dtype::f8_e8m0) return std::ranges::find(bytes, std::byte{0xff}) != bytes.end();
  std::uint64_t exponents = 0;
  if (type == dtype::f8_e4m3) exponents = 0x7f7f7f7f7f7f7f7f;  // Its NaN has the fraction set too.
  if (type == dtype::f8_e5m2) exponents = 0x7c7c7c7c7c7c7c7c;
  if (type == dtype::f16) exponents = 0x7c007c007c007c00;
  if (type == dtype::bf16) exponents = 0x7f807f807f807f80;
  if (type == dtype::f32) exponents = 0x7f8000007f800000;
  if (type == dtype::f64) exponents = 0x7ff0000000000000;
  if (exponents == 0 || bytes.empty()) return false;
  const auto ones = exponents & ~(exponents << 1U);
  const auto signs = exponents + ones;
  std::uint64_t word = 0;
  const auto whole = bytes.size() / sizeof word * sizeof word;
  std::memcpy(&word, bytes.data() + whole, bytes.size() - whole);
  auto carries = (word & exponents) + ones;
  for (std::size_t at = 0; at < whole; at += sizeof word) {
    std::memcpy(&word, bytes.data() + at, sizeof word);
    carries |= (word & exponents) + ones;
  }
  return (carries & signs) != 0;
}

}  // namespace stint::detail
