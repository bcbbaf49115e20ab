#pragma once

#include <array>
#include <bit>
#include <cstddef>
#include <cstring>
#include <type_traits>
#include <vector>

#include <stint/comm/call.hpp>

// Averages for the host and MPI backends, whose reductions take `average` as a sum.
namespace stint::detail {

/// `out[i] = in[i] / divisor`, for a floating-point dtype. `out` may be `in`.
inline void divide_elements(const_view in, std::byte* out, double divisor) {
  with_element_type(in.type(), [&]<class T>(T /*zero*/) {
    if constexpr (!std::is_integral_v<T>) {
      using wide = std::conditional_t<std::is_same_v<T, double>, double, float>;
      // A fixed count is a loop that compilers vectorise even at -O2.
      std::array<T, 32> block{};
      const auto divide = [&, by = static_cast<wide>(divisor)](std::size_t at, std::size_t bytes) {
        std::memcpy(block.data(), in.data() + at, bytes);
        for (auto& each : block) each = T{static_cast<wide>(each) / by};
        std::memcpy(out + at, block.data(), bytes);
      };
      const auto body = in.bytes() - in.bytes() % sizeof block;
      for (std::size_t at = 0; at < body; at += sizeof block) divide(at, sizeof block);
      if (body < in.bytes()) divide(body, in.bytes() - body);
    }
  });
}

/// Has `perform` run the operation, and divides the result if that is an average. A sum of fp16
/// values can overflow where their average does not, so those are first divided by a power of two.
template <class Perform>
void perform_with_average(const operation& request, int ranks, Perform perform) {
  if (request.op != reduction::average || ranks == 1) return perform(request);
  double divisor = ranks;
  auto sum = request;
  std::vector<std::byte> scaled;
  if (request.in.type() == dtype::f16) {
    const auto headroom = std::bit_ceil(static_cast<unsigned>(ranks));
    const bool is_in_place = request.kind == call_kind::all_reduce;
    if (!is_in_place) scaled.resize(request.in.bytes());
    auto* terms = is_in_place ? request.out.data() : scaled.data();
    divide_elements(request.in, terms, headroom);
    sum.in = {terms, request.in.count(), dtype::f16};
    divisor /= headroom;
  }
  perform(sum);
  divide_elements(request.out, request.out.data(), divisor);
}

}  // namespace stint::detail
