#pragma once

#include <concepts>
#include <nlohmann/json.hpp>
#include <string>
#include <type_traits>

#include <stint/core/detail/block.hpp>
#include <stint/core/error.hpp>
#include <stint/core/version.hpp>

// Reads and writes structs as JSON. A struct has one list, `template <class Io> void fields(Io io,
// T&)`, which calls `io(key, member)` for each member. That compiles faster than `to_json` pairs.
namespace stint::detail {

using json = nlohmann::json;

/// Writes a value as one line. Bytes that are not UTF-8, as in a host's name, are replaced.
inline std::string to_line(const json& value) {
  return value.dump(-1, ' ', false, json::error_handler_t::replace);
}

template <class T>
concept json_scalar = std::is_arithmetic_v<T> || std::is_same_v<T, std::string>;

inline std::string name_of_key(std::string key) { return key; }
std::string name_of_key(std::integral auto key) { return std::to_string(key); }

struct json_writer {
  json* out;

  template <class T>
  [[gnu::noinline]] void operator()(const std::string& key, const T& member) const {
    (*out)[key] = write(member);
  }

  template <class T>
  [[gnu::noinline]] void operator()(const char* key, const T& member) const {
    (*this)(std::string{key}, member);
  }

  template <class T>
  void if_present(const char* key, const T& member) const {
    if constexpr (!std::is_arithmetic_v<T>) {
      if (member.empty()) return;
    }
    (*this)(key, member);
  }

  template <class T>
  static json write(const T& value) {
    json result;
    if constexpr (json_scalar<T>) {
      result = value;
    } else if constexpr (std::is_same_v<T, dtype>) {
      result = std::string{name_of(value)};
    } else if constexpr (std::is_enum_v<T>) {
      result = static_cast<int>(value);
    } else if constexpr (requires { value.has_value(); }) {
      if (value) result = write(*value);
    } else if constexpr (requires { typename T::mapped_type; }) {
      result = json(json::value_t::object);
      for (const auto& [key, each] : value) json_writer{&result}(name_of_key(key), each);
    } else if constexpr (requires { value.begin(); }) {
      result = json(json::value_t::array);
      for (const auto& each : value) result.push_back(write(each));
    } else {
      fields(json_writer{&result}, const_cast<T&>(value));  // A writer changes nothing.
    }
    return result;
  }
};

/// Throws `json::exception` for a missing key or a wrong type.
struct json_reader {
  const json* in;

  template <class T>
  [[gnu::noinline]] void operator()(const char* key, T& member) const {
    read(in->at(std::string{key}), member);
  }

  /// For a member that earlier releases did not write.
  template <class T>
  void if_present(const char* key, T& member) const {
    if (in->contains(std::string{key})) (*this)(key, member);
  }

  template <class T>
  static void read(const json& from, T& value) {
    if constexpr (json_scalar<T>) {
      if (std::is_integral_v<T> && from.is_number_float()) {  // The cast could be undefined.
        throw json::type_error::create(302, to_line(from) + " is not a whole number", nullptr);
      }
      from.get_to(value);
    } else if constexpr (std::is_same_v<T, dtype>) {
      const auto type = dtype_named(from.get_ref<const std::string&>());
      if (!type) throw damage_error{to_line(from) + " is not a dtype"};
      value = *type;
    } else if constexpr (std::is_enum_v<T>) {
      value = static_cast<T>(from.get<int>());
    } else if constexpr (requires { value.has_value(); }) {
      if (!from.is_null()) read(from, value.emplace());
    } else if constexpr (requires { typename T::mapped_type; }) {
      for (const auto& [key, each] : from.get_ref<const json::object_t&>()) read(each, value[key]);
    } else if constexpr (requires { value.begin(); }) {
      for (const auto& each : from.get_ref<const json::array_t&>())
        read(each, value.emplace_back());
    } else {
      fields(json_reader{&from}, value);
    }
  }
};

template <class T>
std::string write_json(const T& value) {
  return to_line(json_writer::write(value));
}

template <class T>
T read_json(const std::string& text) {
  T value{};
  json_reader::read(json::parse(text), value);
  return value;
}

template <class Io>
void fields(Io io, version& at) {
  io("generation", at.generation);
  io("step", at.step);
}

template <class Io>
void fields(Io io, flat_range& range) {
  io("begin", range.begin);
  io("end", range.end);
}

template <class Io>
void fields(Io io, box& part) {
  io("offsets", part.offsets);
  io("extents", part.extents);
}

}  // namespace stint::detail
