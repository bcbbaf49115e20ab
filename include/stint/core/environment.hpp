#pragma once

#include <unistd.h>

#include <charconv>
#include <initializer_list>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include <stint/core/error.hpp>

namespace stint {

/// A copy of environment variables, from which options are read. An empty variable counts as unset.
class environment {
 public:
  environment() = default;
  environment(std::initializer_list<std::pair<const std::string, std::string>> variables)
      : variables_{variables} {}

  static environment of_process() {
    environment result;
    for (char** entry = environ; *entry != nullptr; ++entry) {
      const std::string_view text{*entry};
      const auto equals = text.find('=');
      if (equals == std::string_view::npos) continue;
      result.set(std::string{text.substr(0, equals)}, std::string{text.substr(equals + 1)});
    }
    return result;
  }

  void set(const std::string& name, std::string value) { variables_[name] = std::move(value); }

  std::optional<std::string> text(const std::string& name) const {
    const auto found = variables_.find(name);
    if (found == variables_.end() || found->second.empty()) return std::nullopt;
    return found->second;
  }

  template <class Number>
  std::optional<Number> number(const std::string& name) const {
    const auto value = text(name);
    if (!value) return std::nullopt;
    Number result{};
    const char* end = value->data() + value->size();
    const auto parsed = std::from_chars(value->data(), end, result);
    if (parsed.ec != std::errc{} || parsed.ptr != end) {
      throw config_error{name + " is '" + *value + "', which is not a number that it can take"};
    }
    return result;
  }

  const std::map<std::string, std::string>& variables() const { return variables_; }

 private:
  std::map<std::string, std::string> variables_;
};

namespace detail {

/// Throws if a variable is set but empty, as a script's unset `$KEY` leaves it. It is for variables
/// whose absence is dangerous.
inline void refuse_empty(const environment& given, const std::string& name) {
  if (!given.variables().contains(name) || given.text(name)) return;
  throw config_error{name + " is set, but empty"};
}

}  // namespace detail
}  // namespace stint
