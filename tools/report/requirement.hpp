#pragma once

#include <fmt/core.h>

#include <cmath>
#include <cstdlib>
#include <optional>
#include <string>

#include "as_json.hpp"

namespace report {

/// A bound from `--require`, such as `goodput>=0.96`, on any number of the summary's JSON.
class requirement {
 public:
  explicit requirement(std::string text) : text_{text} {
    std::erase(text, ' ');
    const auto sign = text.find_last_of("<>");
    if (sign == 0 || sign == std::string::npos) throw malformed();
    name_ = text.substr(0, sign);
    is_floor_ = text[sign] == '>';
    may_equal_ = text[sign + 1] == '=';
    const char* number = text.c_str() + sign + (may_equal_ ? 2 : 1);
    char* end = nullptr;
    bound_ = std::strtod(number, &end);
    if (end == number || *end != '\0' || !std::isfinite(bound_)) throw malformed();
  }

  /// Why it is not met. A figure that the run has not measured meets nothing.
  std::optional<std::string> breach_in(const json& summary) const {
    const auto figure = figure_in(summary);
    if (!figure.is_number()) return text_ + " is not met: the run has not measured it";
    const auto value = figure.get<double>();
    if (value == bound_ ? may_equal_ : (value > bound_) == is_floor_) return std::nullopt;
    return fmt::format("{} is not met: it is {:g}", text_, value);
  }

 private:
  stint::config_error malformed() const {
    return stint::config_error{
        "the requirement '" + text_ +
        "' does not read NAME>=NUMBER or NAME<=NUMBER; did the shell get it?"};
  }

  json figure_in(const json& summary) const {
    const auto dot = name_.find('.');
    auto whole = summary.value(name_.substr(0, dot), json::array());
    if (dot == std::string::npos && (whole.is_number() || whole.is_null())) return whole;
    if (dot != std::string::npos && whole.is_null()) return whole;
    if (dot != std::string::npos && whole.is_object()) {
      if (const auto part = name_.substr(dot + 1); whole.contains(part)) return whole[part];
    }
    throw stint::config_error{"'" + name_ + "' is no figure of `stint report --json`"};
  }

  std::string text_;
  std::string name_;
  bool is_floor_ = true;
  bool may_equal_ = true;
  double bound_ = 0;
};

}  // namespace report
