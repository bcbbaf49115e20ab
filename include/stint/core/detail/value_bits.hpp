#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstddef>
#include <optional>
#include <type_traits>
#include <variant>
#include <vector>

#include <stint/core/dtype.hpp>

// Lets ranks compare a small value by its bytes, without those that equal values need not share:
// padding, and what an earlier member has left behind in a union.
namespace stint::detail {

/// Only without a union can a cast be a constant expression.
template <class T>
concept has_no_union = requires {
  typename std::bool_constant<(
      static_cast<void>(std::bit_cast<T>(std::array<std::byte, sizeof(T)>{})), true)>;
};

template <class T>
inline constexpr bool is_optional_or_variant = false;
template <class T>
inline constexpr bool is_optional_or_variant<std::optional<T>> = true;
template <class... Ts>
inline constexpr bool is_optional_or_variant<std::variant<Ts...>> = true;

/// The bytes that count of the `T` at `object`. Empty if the compiler cannot tell which those are.
template <class T>
std::vector<std::byte> value_bits_of(const std::byte* object) {
  std::vector<std::byte> bits(object, object + sizeof(T));
  if constexpr (is_optional_or_variant<T>) {
    std::array<std::byte, sizeof(T)> copy{};
    std::ranges::copy(bits, copy.begin());
    const auto value = std::bit_cast<T>(copy);
    const auto bits_of = []<class Member>(const Member& member) {
      return value_bits_of<Member>(reinterpret_cast<const std::byte*>(&member));
    };
    if constexpr (requires { value.index(); }) {
      bits = std::visit(bits_of, value);
      bits.push_back(static_cast<std::byte>(value.index()));
    } else {
      bits = value ? bits_of(*value) : std::vector<std::byte>{};
      bits.push_back(static_cast<std::byte>(value.has_value()));
    }
  } else if constexpr (!std::has_unique_object_representations_v<T> && !find_dtype<T>()) {
#if __has_builtin(__builtin_clear_padding) && !defined(__CUDACC__)
    if constexpr (alignof(T) <= alignof(std::max_align_t) && has_no_union<T>) {
      __builtin_clear_padding(reinterpret_cast<T*>(bits.data()));
      return bits;
    }
#endif
    bits.clear();
  }
  return bits;
}

}  // namespace stint::detail
