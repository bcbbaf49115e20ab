#pragma once

// The kernels of the parallel components. They need a CUDA compiler, and --expt-relaxed-constexpr.

#include <cuda_runtime.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include <stint/device/cuda_digest.cuh>
#include <stint/parallel/detail/element_kernels.hpp>
#include <stint/parallel/detail/square_bins.hpp>

namespace stint::detail {

template <class Kernel>
__global__ void over_indices(std::size_t count, Kernel kernel) {
  const std::size_t threads = std::size_t{gridDim.x} * blockDim.x;
  for (auto i = std::size_t{blockIdx.x} * blockDim.x + threadIdx.x; i < count; i += threads)
    kernel(i);
}

template <class Word>
struct copy_row_word {
  const Word* from;
  Word* to;
  std::size_t width;
  const std::int32_t* from_rows;
  const std::int32_t* to_rows;

  __device__ void operator()(std::size_t i) const {
    const auto row = i / width;
    const auto source = from_rows != nullptr ? static_cast<std::size_t>(from_rows[row]) : row;
    const auto target = to_rows != nullptr ? static_cast<std::size_t>(to_rows[row]) : row;
    to[target * width + i % width] = from[source * width + i % width];
  }
};

/// A warp takes one block at a time, and adds to a bin only when the next block's is another.
struct squares_of_blocks {
  const float* x;
  unsigned long long* bins;
};

template <class Squares>
__global__ void add_block_squares(std::size_t count, Squares given) {
  const auto lanes = static_cast<std::size_t>(warpSize);
  const auto lane = threadIdx.x % lanes;
  const auto stride = std::size_t{gridDim.x} * blockDim.x / lanes * shard_alignment;
  square_bins::term pending{0, 0};
  const auto flush = [&] {
    if (lane == 0 && pending.units != 0)
      atomicAdd(given.bins + pending.bin, static_cast<unsigned long long>(pending.units));
  };
  auto first = (std::size_t{blockIdx.x} * blockDim.x + threadIdx.x) / lanes * shard_alignment;
  for (; first < count; first += stride) {
    double sum = 0;
    for (auto i = first + lane; i < first + shard_alignment && i < count; i += lanes)
      sum += double{given.x[i]} * double{given.x[i]};
    for (int gap = warpSize / 2; gap > 0; gap /= 2) sum += __shfl_xor_sync(~0U, sum, gap);
    const auto next = square_bins::term_of(sum);
    if (next.bin != pending.bin) flush();
    pending = {next.bin, next.units + (next.bin == pending.bin ? pending.units : 0)};
  }
  flush();
}

template <class Argument>
void launch_over(void (*entry)(std::size_t, Argument), std::size_t count, Argument argument,
                 cuda::stream& on) {
  constexpr std::size_t threads = 256;
  cudaLaunchConfig_t launch{};
  launch.gridDim =
      dim3{static_cast<unsigned>(std::min<std::size_t>(count / threads / 8 + 1, 2048))};
  launch.blockDim = dim3{threads};
  launch.stream = on.native_handle();
  check_cuda(cudaLaunchKernelEx(&launch, entry, count, argument), "a parallel component's kernel");
}

template <class Word>
void launch_row_copy(const array_op& op, cuda::stream& on) {
  const copy_row_word<Word> kernel{reinterpret_cast<const Word*>(op.from.data()),
                                   reinterpret_cast<Word*>(op.to.data()),
                                   op.row_bytes / sizeof(Word), op.from_rows, op.to_rows};
  launch_over(over_indices<copy_row_word<Word>>, op.rows * kernel.width, kernel, on);
}

inline void run_on_gpu(const array_op& op, cuda::stream& on) {
  const auto launch = [&]<class Kernel>(Kernel kernel) {
    launch_over(over_indices<Kernel>, op.to.count(), kernel, on);
  };
  const auto addresses = reinterpret_cast<std::uintptr_t>(op.from.data()) |
                         reinterpret_cast<std::uintptr_t>(op.to.data());
  switch (op.what) {
    case array_op::kind::convert:
      return with_element_kernel<false>(op, launch);
    case array_op::kind::add:
      return with_element_kernel<true>(op, launch);
    case array_op::kind::clear:
      return check_cuda(cudaMemsetAsync(op.to.data(), 0, op.to.bytes(), on.native_handle()),
                        "cudaMemsetAsync");
    case array_op::kind::copy_rows:
      if ((addresses | op.row_bytes) % sizeof(uint4) == 0) return launch_row_copy<uint4>(op, on);
      return launch_row_copy<std::uint8_t>(op, on);
    case array_op::kind::add_squares:
      return launch_over(add_block_squares<squares_of_blocks>, op.from.count(),
                         squares_of_blocks{reinterpret_cast<const float*>(op.from.data()),
                                           reinterpret_cast<unsigned long long*>(op.to.data())},
                         on);
  }
}

}  // namespace stint::detail

namespace stint {

/// The same GPU, with the kernels of the parallel components and those of `with_digests`. It can be
/// passed to code that no CUDA compiler has seen.
inline cuda with_kernels(const cuda& gpu) {
  return cuda{gpu.ordinal(), detail::add_terms, detail::run_on_gpu};
}

}  // namespace stint
