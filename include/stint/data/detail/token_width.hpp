#pragma once

#include <algorithm>
#include <array>
#include <cctype>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string_view>

// Catches a file that would be misread as 16-bit tokens. A file without a header does not say how
// wide its tokens are, but a token's high bytes are much smaller than its low ones.
namespace stint::detail {

/// The sums of a file's bytes, by their offset modulo 8.
class byte_columns {
 public:
  explicit byte_columns(std::string_view bytes) {
    for (std::size_t i = 0; i < bytes.size(); ++i) {
      sums_.at(i % sums_.size()) += static_cast<unsigned char>(bytes[i]);
    }
  }

  /// Whether the first half of each group of `width` bytes far outweighs the second.
  bool falls_within(std::size_t width) const { return half(width, 0) > 16 * half(width, 1); }
  bool rises_within(std::size_t width) const { return half(width, 1) > 16 * half(width, 0); }

  /// Whether the bytes at even offsets weigh about as much as those at odd ones.
  bool is_level() const { return half(2, 0) < 2 * half(2, 1) && half(2, 1) < 2 * half(2, 0); }

 private:
  std::uint64_t half(std::size_t width, std::size_t which) const {
    std::uint64_t sum = 0;
    for (std::size_t i = 0; i < sums_.size(); ++i) {
      if (i % width / (width / 2) == which) sum += sums_.at(i);
    }
    return sum;
  }

  std::array<std::uint64_t, 8> sums_{};
};

/// What the start of a file holds and what to do about it, unless that is little-endian 16-bit
/// tokens or the file is too short to tell.
inline std::optional<std::string_view> other_than_16_bit_tokens(std::string_view head) {
  if (head.size() < 16) return std::nullopt;
  const byte_columns columns{head};
  if (columns.falls_within(8)) return "64-bit tokens: store them in 16 or 32 bits";
  if (columns.falls_within(4)) return "32-bit tokens: set the format to uint32";
  if (columns.rises_within(8) || columns.rises_within(4)) {
    return "big-endian or floating-point numbers: store little-endian integers";
  }

  if (head.size() < 256) return std::nullopt;
  if (head.find_first_not_of('\0') == std::string_view::npos) {
    return "zeros, as an unfinished copy does";
  }
  if (columns.rises_within(2)) return "big-endian tokens: store little-endian ones";
  // The low bytes of 16-bit tokens take all values. Text and small alphabets leave many out.
  const auto is_control = [](unsigned char byte) { return byte < ' ' && std::isspace(byte) == 0; };
  const auto has_7_bits = [](unsigned char byte) { return byte < 0x80; };
  const bool is_text = 100 * std::ranges::count_if(head, is_control) < std::ssize(head);
  if (columns.is_level() && (is_text || std::ranges::all_of(head, has_7_bits))) {
    return "text or 8-bit tokens: set the format to text";
  }
  return std::nullopt;
}

}  // namespace stint::detail
