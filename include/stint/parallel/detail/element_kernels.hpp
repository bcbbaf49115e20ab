#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <string>

#include <stint/core/config.hpp>
#include <stint/core/error.hpp>
#include <stint/parallel/detail/array_op.hpp>

// What `convert` and `add` do to one element. The host loops over these, and a GPU launches them.
namespace stint::detail {

template <class From, class To, bool Adds>
struct convert_element {
  const From* from;
  To* to;

  STINT_HOST_DEVICE void operator()(std::size_t i) const {
    if constexpr (std::same_as<From, To> && sizeof(To) == 8) {
      to[i] = Adds ? to[i] + from[i] : from[i];
    } else if constexpr (Adds) {
      to[i] = static_cast<To>(static_cast<float>(to[i]) + static_cast<float>(from[i]));
    } else {
      to[i] = static_cast<To>(static_cast<float>(from[i]));
    }
  }
};

template <bool Adds>
struct encode_element {
  fixed_point format;
  const float* from;
  std::int64_t* to;

  STINT_HOST_DEVICE void operator()(std::size_t i) const {
    to[i] = (Adds ? to[i] : 0) + format.encode(from[i]);
  }
};

struct decode_element {
  fixed_point format;
  const std::int64_t* from;
  float* to;

  STINT_HOST_DEVICE void operator()(std::size_t i) const {
    to[i] = static_cast<float>(format.decode(from[i]));
  }
};

template <class Action>
void with_float_type(dtype type, Action action) {
  if (type == dtype::f32) return action(float{});
  if (type == dtype::bf16) return action(bfloat16{});
  if (type == dtype::f16) return action(float16{});
  throw config_error{std::string{name_of(type)} + " elements cannot be converted or added"};
}

/// Calls `launch` with the kernel for a `convert`, or for an `add` if `Adds`.
template <bool Adds, class Launch>
void with_element_kernel(const array_op& op, Launch launch) {
  const auto from = [&]<class T>(T) { return reinterpret_cast<const T*>(op.from.data()); };
  const auto to = [&]<class T>(T) { return reinterpret_cast<T*>(op.to.data()); };
  const auto convert = [&]<class From, class To>(From source, To target) {
    launch(convert_element<From, To, Adds>{from(source), to(target)});
  };
  const auto are_both = [&](dtype type) { return op.from.type() == type && op.to.type() == type; };
  constexpr std::int64_t integer = 0;
  if (are_both(dtype::i64)) return convert(integer, integer);
  if (are_both(dtype::f64)) return convert(0.0, 0.0);
  if (op.format && op.to.type() == dtype::i64)
    return launch(encode_element<Adds>{*op.format, from(0.0F), to(integer)});
  if (op.format && op.from.type() == dtype::i64)
    return launch(decode_element{*op.format, from(integer), to(0.0F)});
  with_float_type(op.from.type(), [&](auto source) {
    with_float_type(op.to.type(), [&](auto target) { convert(source, target); });
  });
}

}  // namespace stint::detail
