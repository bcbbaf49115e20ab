#pragma once

#include <array>
#include <cstddef>
#include <cstring>
#include <type_traits>

#include <stint/comm/call.hpp>

// The copies and element-wise reductions of the host and MPI backends.
namespace stint::detail {

inline constexpr std::size_t vector_bytes = 32;

inline void copy_elements(const_view from, view to) {
  if (from.bytes() > 0 && from.data() != to.data()) {
    std::memcpy(to.data(), from.data(), from.bytes());
  }
}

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

/// A fixed count with no dependences is a loop that compilers vectorise even at -O2.
template <class T, reduction Op>
[[gnu::always_inline]] inline void reduce_vectors(std::byte* out, const std::byte* a,
                                                  const std::byte* b, std::size_t bytes) {
  for (std::size_t start = 0; start < bytes; start += vector_bytes) {
#ifdef __clang__
#pragma clang loop vectorize(assume_safety)
#else
#pragma GCC ivdep
#endif
    for (std::size_t i = 0; i < vector_bytes / sizeof(T); ++i) {
      const auto at = start + i * sizeof(T);
      T left;
      T right;
      std::memcpy(&left, a + at, sizeof(T));
      std::memcpy(&right, b + at, sizeof(T));
      const auto result = combine<T, Op>(left, right);
      std::memcpy(out + at, &result, sizeof(T));
    }
  }
}

#ifdef __x86_64__
template <class T, reduction Op>
[[gnu::target("avx2")]] void reduce_with_avx2(std::byte* out, const std::byte* a,
                                              const std::byte* b, std::size_t bytes) {
  reduce_vectors<T, Op>(out, a, b, bytes);
}

using eight_halves [[gnu::vector_size(16)]] = short;
using eight_floats [[gnu::vector_size(32)]] = float;

/// Compilers differ in their builtins for this, and <immintrin.h> would slow users' builds.
[[gnu::target("avx2,f16c")]] inline eight_floats widen_halves(const std::byte* from) {
  eight_halves narrow;
  eight_floats wide;
  std::memcpy(&narrow, from, sizeof narrow);
  asm("vcvtph2ps {%1, %0|%0, %1}" : "=x"(wide) : "x"(narrow));
  return wide;
}

/// Every processor with AVX2 converts halves in hardware.
template <reduction Op>
[[gnu::target("avx2,f16c")]] void reduce_with_f16c(std::byte* out, const std::byte* a,
                                                   const std::byte* b, std::size_t bytes) {
  for (std::size_t at = 0; at < bytes; at += sizeof(eight_halves)) {
    auto left = widen_halves(a + at);
    const auto right = widen_halves(b + at);
    if constexpr (Op == reduction::min) left = right < left ? right : left;
    if constexpr (Op == reduction::max) left = left < right ? right : left;
    if constexpr (Op == reduction::sum) left += right;
    const eight_halves narrow = __builtin_ia32_vcvtps2ph256(left, /*to nearest even*/ 0);
    std::memcpy(out + at, &narrow, sizeof narrow);
  }
}
#endif

/// `out[i] = a[i] op b[i]`, with the best instructions of the processor that it runs on. The
/// buffers need no alignment, and `out` may be `a`. For an average it adds.
class reduce_kernel {
 public:
  reduce_kernel() = default;
  reduce_kernel(dtype type, reduction op) : loop_{choose(type, op)} {}

  explicit operator bool() const { return loop_ != nullptr; }

  void operator()(std::byte* out, const std::byte* a, const std::byte* b, std::size_t bytes) const {
    const auto tail = bytes % vector_bytes;
    const auto body = bytes - tail;
    loop_(out, a, b, body);
    if (tail == 0) return;
    std::array<std::byte, vector_bytes> left{};
    std::array<std::byte, vector_bytes> right{};
    std::memcpy(left.data(), a + body, tail);
    std::memcpy(right.data(), b + body, tail);
    loop_(left.data(), left.data(), right.data(), vector_bytes);
    std::memcpy(out + body, left.data(), tail);
  }

 private:
  using loop = void (*)(std::byte*, const std::byte*, const std::byte*, std::size_t);

  template <class T, reduction Op>
  static loop choose() {
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx2")) {
      if constexpr (std::is_same_v<T, float16>) {
        return reduce_with_f16c<Op>;
      } else {
        return reduce_with_avx2<T, Op>;
      }
    }
#endif
    return reduce_vectors<T, Op>;
  }

  template <class T>
  static loop choose(reduction op) {
    if (op == reduction::min) return choose<T, reduction::min>();
    if (op == reduction::max) return choose<T, reduction::max>();
    // Unsigned addition gives the same bits, and wraps where signed addition is undefined.
    if constexpr (std::is_integral_v<T>) {
      return choose<std::make_unsigned_t<T>, reduction::sum>();
    } else {
      return choose<T, reduction::sum>();
    }
  }

  static loop choose(dtype type, reduction op) {
    return with_element_type(type, [&]<class T>(T /*zero*/) { return choose<T>(op); });
  }

  loop loop_ = nullptr;
};

}  // namespace stint::detail
