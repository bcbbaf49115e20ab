#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <string>

namespace stint {

/// The outcome of a check. Of several outcomes, the one that is listed last counts.
enum class check_status : std::uint8_t { skipped, pass, warn, fail };

inline std::string name_of(check_status status) {
  return std::array{"skipped", "pass", "warn", "fail"}.at(static_cast<std::size_t>(status));
}

/// The result of one active check of `check_host` or `check_pairs`.
struct check_result {
  std::string name{};
  check_status status = check_status::skipped;
  std::string detail{};

  /// Adds to the detail, and keeps the greater status.
  void note(check_status found, const std::string& text) {
    status = std::max(status, found);
    detail += (detail.empty() ? "" : "; ") + text;
  }
};

}  // namespace stint
