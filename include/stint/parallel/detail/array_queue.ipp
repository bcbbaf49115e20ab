#include <algorithm>
#include <array>
#include <cstring>
#include <numeric>
#include <span>

#include <stint/parallel/detail/array_queue.hpp>
#include <stint/parallel/detail/element_kernels.hpp>
#include <stint/parallel/detail/square_bins.hpp>

namespace stint::detail {

/// In several lanes, so that it vectorises without a change of order.
inline double sum_of_squares(std::span<const float> block) {
  std::array<double, 8> lanes{};
  const auto square = [&](std::size_t i) { return double{block[i]} * double{block[i]}; };
  std::size_t i = 0;
  for (; i + lanes.size() <= block.size(); i += lanes.size()) {
    for (std::size_t lane = 0; lane < lanes.size(); ++lane) lanes[lane] += square(i + lane);
  }
  for (; i < block.size(); ++i) lanes[0] += square(i);
  return std::accumulate(lanes.begin(), lanes.end(), 0.0);
}

inline void add_squares_on_host(const array_op& op) {
  const std::span all{reinterpret_cast<const float*>(op.from.data()), op.from.count()};
  auto* bins = reinterpret_cast<std::uint64_t*>(op.to.data());
  for (std::size_t at = 0; at < all.size(); at += shard_alignment) {
    const auto block = all.subspan(at, std::min(shard_alignment, all.size() - at));
    const auto [bin, units] = square_bins::term_of(sum_of_squares(block));
    bins[bin] += units;
  }
}

inline void copy_rows_on_host(const array_op& op) {
  const auto offset = [&](const std::int32_t* rows, std::size_t i) {
    return (rows != nullptr ? static_cast<std::size_t>(rows[i]) : i) * op.row_bytes;
  };
  for (std::size_t i = 0; i < op.rows; ++i) {
    std::memcpy(op.to.data() + offset(op.to_rows, i), op.from.data() + offset(op.from_rows, i),
                op.row_bytes);
  }
}

/// Runs of a fixed length with no dependences are loops that compilers vectorise even at -O2.
template <class Kernel>
void for_each_element(std::size_t count, Kernel kernel) {
  constexpr std::size_t run = 32;
  std::size_t first = 0;
  for (; first + run <= count; first += run) {
#ifndef __clang__
#pragma GCC ivdep
#endif
    for (std::size_t i = 0; i < run; ++i) kernel(first + i);
  }
  for (; first < count; ++first) kernel(first);
}

void run_on_host(const array_op& op) {
  const auto loop = [&](auto kernel) { for_each_element(op.to.count(), kernel); };
  switch (op.what) {
    case array_op::kind::convert:
      return with_element_kernel<false>(op, loop);
    case array_op::kind::add:
      return with_element_kernel<true>(op, loop);
    case array_op::kind::clear:
      std::fill_n(op.to.data(), op.to.bytes(), std::byte{});
      return;
    case array_op::kind::copy_rows:
      return copy_rows_on_host(op);
    case array_op::kind::add_squares:
      return add_squares_on_host(op);
  }
}

}  // namespace stint::detail
