#pragma once

#include <fmt/core.h>

#include <functional>
#include <istream>
#include <streambuf>
#include <string>
#include <string_view>

#include <stint/core/detail/json.hpp>
#include <stint/topology/detail/files/link_layer_names.hpp>
#include <stint/topology/detail/files/source.hpp>
#include <stint/topology/detail/host_fields.hpp>

namespace stint::detail::files {

/// Lets a parser read text in place, and tells how far it has come.
class text_buffer : public std::streambuf {
 public:
  explicit text_buffer(std::string_view text) {
    auto* const start = const_cast<char*>(text.data());  // It is only read.
    setg(start, start, start + text.size());
  }

  std::size_t offset() const { return static_cast<std::size_t>(gptr() - eback()); }
};

/// The parser's message, without its prefix and position.
inline std::string cause_of(const json::exception& problem) {
  std::string_view text = problem.what();
  take_until(text, ' ');
  if (text.starts_with("parse error")) take_until(text, ':');
  return std::string{trimmed(text.substr(0, 200))};
}

/// Parses an object whose lists may be long. Each object in such a list goes to `take` with the
/// list's key, and is then dropped. What `take` throws is reported with that object's line.
inline json parse_json_lists(const source& in,
                             const std::function<void(const std::string&, const json&)>& take) {
  text_buffer buffer{in.text()};
  std::istream stream{&buffer};
  std::string key;
  bool is_in_list = false;
  std::size_t start = 0;
  const auto on_event = [&](int depth, json::parse_event_t event, const json& value) {
    using seen = json::parse_event_t;
    if (depth >= max_nesting && (event == seen::object_start || event == seen::array_start)) {
      in.fail_at(buffer.offset() - 1,
                 fmt::format("is nested deeper than the limit of {}", max_nesting));
    }
    if (depth == 1 && event == seen::key) key = value.get<std::string>();
    if (depth == 1) is_in_list = event == seen::array_start;
    if (depth != 2 || !is_in_list) return true;
    if (event == seen::object_start) start = buffer.offset() - 1;
    if (event != seen::object_end) return true;
    try {
      take(key, value);
    } catch (const config_error& problem) {
      in.fail_at(start, fmt::format("in this entry of \"{}\": {}", key, problem.what()));
    }
    return false;
  };
  try {
    return json::parse(stream, on_event, true, /*ignore_comments=*/true);
  } catch (const json::exception& problem) {
    in.fail_at(std::max<std::size_t>(buffer.offset(), 1) - 1,
               "is not valid JSON: " + cause_of(problem));
  }
}

/// Reads the members that `fields` lists from JSON that a person may have edited. A key may be
/// missing or null, and a value of the wrong type or range is named in the error.
struct checked_reader {
  const json* in;

  template <class T>
  void operator()(const char* key, T& member) const {
    if (const auto found = in->find(key); found != in->end()) read(key, *found, member);
  }

  template <class T>
  static void read(const char* key, const json& from, T& value) {
    if (from.is_null()) return;
    if constexpr (json_scalar<T>) {
      expect(key, from, fits<T>(from));
      from.get_to(value);
    } else if constexpr (std::is_enum_v<T>) {
      expect(key, from, from.is_string());
      value = link_layer_named(from.get<std::string>());
    } else if constexpr (requires { value.has_value(); }) {
      read(key, from, value.emplace());
    } else if constexpr (requires { value.begin(); }) {
      expect(key, from, from.is_array());
      for (const auto& each : from) {
        expect(key, each, !each.is_null() || std::is_same_v<T, std::vector<std::string>>);
        read(key, each, value.emplace_back());
      }
    } else {
      expect(key, from, from.is_object());
      fields(checked_reader{&from}, value);
    }
  }

 private:
  template <class T>
  static bool fits(const json& value) {
    if constexpr (std::is_same_v<T, bool>) {
      return value.is_boolean();
    } else if constexpr (std::is_integral_v<T>) {
      if (value.is_number_unsigned()) return std::in_range<T>(value.get<std::uint64_t>());
      return value.is_number_integer() && std::in_range<T>(value.get<std::int64_t>());
    } else {
      return std::is_floating_point_v<T> ? value.is_number() : value.is_string();
    }
  }

  static void expect(const char* key, const json& value, bool is_right) {
    if (is_right) return;
    throw config_error{fmt::format("\"{}\" cannot hold {}", key, quote(to_line(value)))};
  }
};

}  // namespace stint::detail::files
