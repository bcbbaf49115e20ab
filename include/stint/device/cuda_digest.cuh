#pragma once

// The kernel behind `digester<cuda>`. It needs a CUDA compiler.

#include <cuda_runtime.h>

#include <algorithm>
#include <cstdint>

#include <stint/device/cuda.hpp>
#include <stint/device/digest.hpp>

namespace stint::detail {

template <class Terms>
__global__ void sum_terms(Terms terms, unsigned long long* total) {
  unsigned long long sum = 0;
  const std::size_t threads = std::size_t{gridDim.x} * blockDim.x;
  for (auto i = std::size_t{blockIdx.x} * blockDim.x + threadIdx.x; i < terms.count();
       i += threads) {
    sum += terms(i);
  }
  for (int gap = warpSize / 2; gap > 0; gap /= 2) sum += __shfl_xor_sync(~0U, sum, gap);
  if (threadIdx.x % static_cast<unsigned>(warpSize) == 0) atomicAdd(total, sum);
}

// NOLINTNEXTLINE(readability-non-const-parameter): the kernel writes to it.
inline void add_terms(const digest_terms& terms, std::uint64_t* sum, cuda::stream& on) {
  constexpr std::size_t threads = 256;
  constexpr std::size_t terms_per_block = 16 * threads;
  cudaLaunchConfig_t launch{};
  launch.gridDim =
      dim3{static_cast<unsigned>(std::min<std::size_t>(terms.count() / terms_per_block + 1, 2048))};
  launch.blockDim = dim3{threads};
  launch.stream = on.native_handle();
  check_cuda(cudaLaunchKernelEx(&launch, sum_terms<digest_terms>, terms,
                                reinterpret_cast<unsigned long long*>(sum)),
             "the digest kernel");
}

}  // namespace stint::detail

namespace stint {

/// The same GPU, on which a job compares its replicas without copying them to the host. It can be
/// passed to code that no CUDA compiler has seen.
inline cuda with_digests(const cuda& gpu) {
  return cuda{gpu.ordinal(), detail::add_terms, gpu.array_ops()};
}

}  // namespace stint
