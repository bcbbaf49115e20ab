#pragma once

#include <algorithm>
#include <array>
#include <charconv>
#include <string>
#include <type_traits>

#include <stint/core/detail/json.hpp>
#include <stint/topology/detail/files/link_layer_names.hpp>
#include <stint/topology/detail/host_fields.hpp>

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

}  // namespace stint::detail::files
