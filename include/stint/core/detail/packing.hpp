#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>
#include <type_traits>

#include <stint/core/error.hpp>

// The field lists of json.hpp in a compact form, without their keys, for what passes between the
// processes of one protocol version. All that stint runs on is little-endian.
namespace stint::detail {

template <class T>
concept packs_as_bytes = std::is_arithmetic_v<T> || std::is_enum_v<T>;

struct packer {
  std::string* out;

  template <class T>
  [[gnu::noinline]] void operator()(const char* key, const T& value) const {
    if constexpr (packs_as_bytes<T>) {
      out->append(reinterpret_cast<const char*>(&value), sizeof value);
    } else if constexpr (std::is_same_v<T, std::string>) {
      (*this)(key, static_cast<std::uint32_t>(value.size()));
      out->append(value);
    } else if constexpr (requires { value.has_value(); }) {
      (*this)(key, value.has_value());
      if (value) (*this)(key, *value);
    } else if constexpr (requires { value.second; }) {
      (*this)(key, value.first);
      (*this)(key, value.second);
    } else if constexpr (requires { value.begin(); }) {
      (*this)(key, static_cast<std::uint32_t>(value.size()));
      for (const auto& each : value) (*this)(key, each);
    } else {
      fields(*this, const_cast<T&>(value));  // A packer changes nothing.
    }
  }
};

/// Throws `regroup` if the bytes run out.
struct unpacker {
  std::string_view* in;

  template <class T>
  [[gnu::noinline]] void operator()(const char* key, T& value) const {
    if constexpr (std::is_same_v<T, bool>) {
      value = take(1)[0] != 0;
    } else if constexpr (packs_as_bytes<T>) {
      take(sizeof value).copy(reinterpret_cast<char*>(&value), sizeof value);
    } else if constexpr (std::is_same_v<T, std::string>) {
      value = take(next<std::uint32_t>());
    } else if constexpr (requires { value.has_value(); }) {
      if (next<bool>()) (*this)(key, value.emplace());
    } else if constexpr (requires { typename T::mapped_type; }) {
      for (auto left = next<std::uint32_t>(); left > 0; --left) {
        (*this)(key, value[next<typename T::key_type>()]);
      }
    } else if constexpr (requires { value.second; }) {
      (*this)(key, value.first);
      (*this)(key, value.second);
    } else if constexpr (requires { value.begin(); }) {
      for (auto left = next<std::uint32_t>(); left > 0; --left) (*this)(key, value.emplace_back());
    } else {
      fields(*this, value);
    }
  }

  template <class T>
  T next() const {
    T value{};
    (*this)("", value);
    return value;
  }

  std::string_view take(std::size_t bytes) const {
    if (bytes > in->size()) throw regroup{"a message is cut short"};
    const auto taken = in->substr(0, bytes);
    in->remove_prefix(bytes);
    return taken;
  }
};

template <class T>
std::string pack(const T& value) {
  std::string bytes;
  packer{&bytes}("", value);
  return bytes;
}

template <class T>
T unpack(std::string_view bytes) {
  return unpacker{&bytes}.next<T>();
}

}  // namespace stint::detail
