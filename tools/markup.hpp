#pragma once

#include <string>
#include <string_view>

/// Escapes any bytes for HTML or SVG, in an element or in an attribute.
inline std::string as_markup(std::string_view text) {
  std::string safe;
  for (const char each : text) {
    if (std::string_view{"&<>\"'"}.find(each) != std::string_view::npos) {
      safe += "&#" + std::to_string(int{each}) + ";";
    } else {
      safe += each >= ' ' && each <= '~' ? each : '?';
    }
  }
  return safe;
}
