#pragma once

// Included ahead of a .cu file, this lets a C++ compiler build its kernels for the doubles'
// streams. A warp has one lane, or with DOUBLES_WARP=32 as many fibers, which meet at each shuffle.

#include <cuda_runtime.h>

#include <atomic>
#include <cstdint>
#include <cstring>
#include <functional>
#include <tuple>

#include "memory.hpp"

extern thread_local uint3 threadIdx, blockIdx, blockDim, gridDim;
extern const int warpSize;

namespace doubles {

/// `prepare` runs on the stream, and gives what each of the grid's threads is to do.
cudaError_t enqueue_grid(const cudaLaunchConfig_t& launch,
                         std::function<std::function<void()>()> prepare);

std::uint64_t shuffle_xor(unsigned lanes, std::uint64_t bits, int gap);

template <class Argument>
Argument translated(Argument argument) {
#if __has_builtin(__builtin_clear_padding)
  __builtin_clear_padding(&argument);
#endif
  translate_addresses(static_cast<void*>(&argument), sizeof argument);  // NOLINT: may be a pointer.
  return argument;
}

template <class... Parameters>
cudaError_t launch(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...),
                   std::type_identity_t<Parameters>... arguments) {
  static_assert((std::is_trivially_copyable_v<Parameters> && ...));
  return enqueue_grid(*config, [=] { return std::bind_front(kernel, translated(arguments)...); });
}

/// What the build puts in the place of `kernel<<<...>>>`.
template <class Kernel>
auto configured(Kernel kernel, dim3 grid, dim3 block, std::size_t shared, cudaStream_t stream) {
  return [=](auto... arguments) {
    const cudaLaunchConfig_t config{grid, block, shared, stream, nullptr, 0};
    launch(&config, kernel, arguments...);
  };
}

}  // namespace doubles

template <class T>
T __shfl_xor_sync(unsigned lanes, T value, int gap) {
  std::uint64_t bits = 0;
  std::memcpy(&bits, &value, sizeof value);
  bits = doubles::shuffle_xor(lanes, bits, gap);
  std::memcpy(&value, &bits, sizeof value);
  return value;
}

template <class T>
T atomicAdd(T* sum, T term) {
  return std::atomic_ref{*sum}.fetch_add(term);
}

#define cudaLaunchKernelEx doubles::launch
