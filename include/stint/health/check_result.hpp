#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <string>

namespace stint {

/// From the least to the most telling.
enum class check_status : std::uint8_t { skipped, pass, warn, fail };

inline std::string name_of(check_status status) {
  return std::array{"skipped", "pass", "warn", "fail"}.at(static_cast<std::size_t>(status));
}

struct check_result {
  std::string name{};
  check_status status = check_status::skipped;
  std::string detail{};

  /// Adds to the detail, and keeps the more telling status.
  void note(check_status found, const std::string& text) {
    status = std::max(status, found);
    detail += (detail.empty() ? "" : "; ") + text;
  }
};

}  // namespace stint
