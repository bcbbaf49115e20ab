#pragma once

#include <array>
#include <cstddef>
#include <cstring>
#include <type_traits>

#include <stint/comm/communicator.hpp>
#include <stint/core/error.hpp>

namespace stint::detail {

/// `out[i] = a[i] op b[i]`. The buffers need no alignment, and `out` may be `a`.
using reduce_kernel = void (*)(std::byte* out, const std::byte* a, const std::byte* b,
                               std::size_t bytes);

template <class T, reduction Op>
[[gnu::always_inline]] inline T combine(T a, T b) {
  if constexpr (std::is_class_v<T>) {
    return T{combine<float, Op>(static_cast<float>(a), static_cast<float>(b))};
  } else if constexpr (Op == reduction::min) {
    return b < a ? b : a;
  } else if constexpr (Op == reduction::max) {
    return a < b ? b : a;
  } else {
    return static_cast<T>(a + b);
  }
}

/// A fixed count on local arrays is a loop that compilers vectorise even at -O2.
template <class T, reduction Op, std::size_t Count>
[[gnu::always_inline]] inline void reduce_block(std::byte* out, const std::byte* a,
                                                const std::byte* b) {
  std::array<T, Count> left;
  std::array<T, Count> right;
  std::memcpy(left.data(), a, sizeof left);
  std::memcpy(right.data(), b, sizeof right);
  for (std::size_t i = 0; i < Count; ++i) left[i] = combine<T, Op>(left[i], right[i]);
  std::memcpy(out, left.data(), sizeof left);
}

template <class T, reduction Op>
[[gnu::always_inline]] inline void reduce_baseline(std::byte* out, const std::byte* a,
                                                   const std::byte* b, std::size_t bytes) {
  constexpr std::size_t block = 32;
  std::size_t at = 0;
  for (; at + block <= bytes; at += block) {
    reduce_block<T, Op, block / sizeof(T)>(out + at, a + at, b + at);
  }
  for (; at < bytes; at += sizeof(T)) reduce_block<T, Op, 1>(out + at, a + at, b + at);
}

#ifdef __x86_64__
template <class T, reduction Op>
[[gnu::target("avx2")]] void reduce_avx2(std::byte* out, const std::byte* a, const std::byte* b,
                                         std::size_t bytes) {
  reduce_baseline<T, Op>(out, a, b, bytes);
}
#endif

template <class T, reduction Op>
reduce_kernel best_kernel() {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2")) return reduce_avx2<T, Op>;
#endif
  return [](std::byte* out, const std::byte* a, const std::byte* b, std::size_t bytes) {
    reduce_baseline<T, Op>(out, a, b, bytes);
  };
}

template <class T>
reduce_kernel kernel_for(reduction op) {
  if (op == reduction::min) return best_kernel<T, reduction::min>();
  if (op == reduction::max) return best_kernel<T, reduction::max>();
  // Unsigned addition gives the same bits, and wraps where signed addition is undefined.
  if constexpr (std::is_integral_v<T>) {
    return best_kernel<std::make_unsigned_t<T>, reduction::sum>();
  } else {
    return best_kernel<T, reduction::sum>();
  }
}

inline reduce_kernel kernel_for(dtype type, reduction op) {
  switch (type) {
    case dtype::u8:
      return kernel_for<std::uint8_t>(op);
    case dtype::u32:
      return kernel_for<std::uint32_t>(op);
    case dtype::u64:
      return kernel_for<std::uint64_t>(op);
    case dtype::i8:
      return kernel_for<std::int8_t>(op);
    case dtype::i32:
      return kernel_for<std::int32_t>(op);
    case dtype::i64:
      return kernel_for<std::int64_t>(op);
    case dtype::f16:
      return kernel_for<float16>(op);
    case dtype::bf16:
      return kernel_for<bfloat16>(op);
    case dtype::f32:
      return kernel_for<float>(op);
    case dtype::f64:
      return kernel_for<double>(op);
    default:
      throw config_error{"this dtype cannot be reduced"};
  }
}

}  // namespace stint::detail
