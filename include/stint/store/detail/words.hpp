#pragma once

#include <algorithm>
#include <string_view>

namespace stint::detail {

inline std::string_view without_blanks(std::string_view text) {
  text.remove_prefix(std::min(text.find_first_not_of(" \t\r\n"), text.size()));
  return text.substr(0, text.find_last_not_of(" \t\r\n") + 1);
}

/// Whether it is printable ASCII without spaces, and so is safe in a header.
inline bool is_one_word(std::string_view text) {
  return std::ranges::all_of(text, [](char each) { return each > ' ' && each <= '~'; });
}

}  // namespace stint::detail
