#pragma once

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

#include <stint/core/detail/json.hpp>
#include <stint/core/detail/text.hpp>
#include <stint/topology/detail/host_fields.hpp>

// The cluster graph's own JSON, as `stint topo --json` writes it and as it is read back.
namespace stint::detail::files {

/// Writes the members that `fields` lists straight to JSON text: a tree of JSON values would take
/// seconds and gigabytes for a large cluster. An empty string is unknown, and becomes null.
class cluster_writer {
 public:
  /// Adds members to an object that `out` has opened.
  explicit cluster_writer(std::string& out) : out_{&out} {}

  template <class T>
  void operator()(const char* key, const T& member) {
    separate();
    out_->append("\"").append(key).append("\":");
    write(member);
  }

 private:
  void separate() {
    if (out_->back() != '{' && out_->back() != '[') out_->push_back(',');
  }

  void write(const std::string& text) {
    const auto is_plain = [](char c) { return c >= ' ' && c <= '~' && c != '"' && c != '\\'; };
    if (text.empty()) {
      out_->append("null");
    } else if (std::ranges::all_of(text, is_plain)) {
      out_->append("\"").append(text).append("\"");
    } else {
      out_->append(to_line(text));
    }
  }

  template <class T>
  void write(const T& value) {
    if constexpr (std::is_same_v<T, bool>) {
      out_->append(value ? "true" : "false");
    } else if constexpr (std::is_arithmetic_v<T>) {
      std::array<char, 32> digits{};
      out_->append(digits.data(), std::to_chars(digits.begin(), digits.end(), value).ptr);
    } else if constexpr (std::is_enum_v<T>) {
      write(std::string{link_layer_name(value)});
    } else if constexpr (requires { value.has_value(); }) {
      value ? write(*value) : write(std::string{});
    } else if constexpr (requires { value.begin(); }) {
      out_->push_back('[');
      for (const auto& each : value) {
        separate();
        write(each);
      }
      out_->push_back(']');
    } else {
      out_->push_back('{');
      fields(*this, const_cast<T&>(value));  // A writer changes nothing.
      out_->push_back('}');
    }
  }

  std::string* out_;
};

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
