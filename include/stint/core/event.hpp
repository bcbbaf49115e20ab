#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <variant>
#include <vector>

#include <stint/core/time.hpp>

namespace stint {

/// A process of a generation, as events list it.
struct member {
  int rank = 0;
  std::string host{};
  int pid = 0;
};

/// One thing that happened to a job. `docs/events.md` lists the names and their fields.
struct event {
  using value = std::variant<std::int64_t, double, std::string, std::vector<member>>;

  std::string name{};
  std::int64_t generation = 0;
  std::map<std::string, value> fields{};
  double time = detail::unix_time();

  /// The field if it is there and has that type, or null.
  template <class T>
  const T* find(const std::string& field) const {
    const auto found = fields.find(field);
    return found == fields.end() ? nullptr : std::get_if<T>(&found->second);
  }

  double number(const std::string& field, double otherwise = 0) const {
    if (const auto* whole = find<std::int64_t>(field)) return static_cast<double>(*whole);
    const auto* real = find<double>(field);
    return real != nullptr ? *real : otherwise;
  }

  std::string text(const std::string& field) const {
    const auto* found = find<std::string>(field);
    return found != nullptr ? *found : std::string{};
  }
};

/// Called from any of the library's threads. It must return quickly and must not throw.
using event_sink = std::function<void(const event&)>;

}  // namespace stint
