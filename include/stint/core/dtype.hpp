#pragma once

#include <array>
#include <bit>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string_view>
#include <type_traits>

#include <stint/core/half.hpp>

namespace stint {

static_assert(std::endian::native == std::endian::little, "stint's formats are little-endian");

/// The element type of a tensor or a view.
enum class dtype : std::uint8_t {
  u8,
  u16,
  u32,
  u64,
  i8,
  i16,
  i32,
  i64,
  f16,
  bf16,
  f32,
  f64,
  f8_e4m3,
  f8_e5m2,
  boolean,
  f8_e8m0,  ///< A power of two, as the scales of MXFP8 are.
  /// Two E2M1 values in a byte, the first in the low bits. A view counts the bytes, as PyTorch's
  /// `float4_e2m1fn_x2` does. A `layout` counts the values, as safetensors does.
  f4_e2m1_x2
};

namespace detail {

struct dtype_facts {
  std::string_view name;
  std::size_t size;
  int values = 1;  ///< In one element.
};

inline constexpr std::array<dtype_facts, 17> dtype_table{{
    {"U8", 1},
    {"U16", 2},
    {"U32", 4},
    {"U64", 8},
    {"I8", 1},
    {"I16", 2},
    {"I32", 4},
    {"I64", 8},
    {"F16", 2},
    {"BF16", 2},
    {"F32", 4},
    {"F64", 8},
    {"F8_E4M3", 1},
    {"F8_E5M2", 1},
    {"BOOL", 1},
    {"F8_E8M0", 1},
    {"F4", 1, 2},
}};

constexpr int values_per_element(dtype type) {
  return dtype_table[static_cast<std::size_t>(type)].values;
}

constexpr std::optional<dtype> dtype_named(std::string_view name) {
  for (std::size_t i = 0; i < dtype_table.size(); ++i) {
    if (dtype_table[i].name == name) return static_cast<dtype>(i);
  }
  return std::nullopt;
}

template <class T>
constexpr std::optional<dtype> find_dtype() {
  if (std::same_as<T, bool>) return dtype::boolean;
  // The sign of char depends on the platform; a checkpoint must not.
  if (std::same_as<T, char> || std::same_as<T, std::byte>) return dtype::u8;
  if (std::same_as<T, float16>) return dtype::f16;
  if (std::same_as<T, bfloat16>) return dtype::bf16;
  if (std::same_as<T, float>) return dtype::f32;
  if (std::same_as<T, double>) return dtype::f64;
  if constexpr (std::integral<T>) {
    const auto narrowest = static_cast<int>(std::is_signed_v<T> ? dtype::i8 : dtype::u8);
    return static_cast<dtype>(narrowest + std::countr_zero(sizeof(T)));
  } else {
    return std::nullopt;
  }
}

}  // namespace detail

/// A C++ type that has a `dtype`.
template <class T>
concept element = detail::find_dtype<std::remove_cv_t<T>>().has_value();

template <element T>
inline constexpr dtype dtype_of = *detail::find_dtype<std::remove_cv_t<T>>();

constexpr std::size_t size_of(dtype type) {
  return detail::dtype_table[static_cast<std::size_t>(type)].size;
}

/// The name that safetensors uses.
constexpr std::string_view name_of(dtype type) {
  return detail::dtype_table[static_cast<std::size_t>(type)].name;
}

}  // namespace stint
