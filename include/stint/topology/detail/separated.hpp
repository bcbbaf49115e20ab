#pragma once

#include <algorithm>
#include <string>
#include <string_view>
#include <vector>

namespace stint::detail {

/// Splits text at a separator, and trims the blanks around each item. Empty items are kept.
inline std::vector<std::string> separated_by(char separator, std::string_view text) {
  std::vector<std::string> items;
  for (std::size_t start = 0; start <= text.size();) {
    const auto end = std::min(text.find(separator, start), text.size());
    auto& item = items.emplace_back(text.substr(start, end - start));
    item.erase(item.find_last_not_of(" \t\r") + 1);
    item.erase(0, item.find_first_not_of(" \t\r"));
    start = end + 1;
  }
  return items;
}

}  // namespace stint::detail
