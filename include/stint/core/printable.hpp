#pragma once

#include <cstddef>
#include <string>
#include <string_view>

namespace stint {

/// Makes text from a log, a file or another host safe to print on a terminal. Each control
/// character, except those in `kept`, is written as an escape such as `\x1b`.
inline std::string printable(std::string_view text, std::string_view kept = "") {
  const auto byte_at = [&](std::size_t i) -> unsigned {
    return i < text.size() ? static_cast<unsigned char>(text[i]) : 0;
  };
  std::string shown;
  for (std::size_t i = 0; i < text.size(); ++i) {
    const bool is_c1 = byte_at(i) == 0xc2 && (byte_at(i + 1) & 0xe0U) == 0x80;
    const unsigned code = byte_at(is_c1 ? ++i : i);
    if (is_c1 || ((code < 0x20 || code == 0x7f) && kept.find(text[i]) == std::string_view::npos)) {
      constexpr std::string_view digits = "0123456789abcdef";
      shown += {'\\', 'x', digits[code >> 4U], digits[code & 15U]};
    } else {
      shown += text[i];
    }
  }
  return shown;
}

}  // namespace stint
