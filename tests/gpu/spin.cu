#include "spin.hpp"

#include <cuda_runtime.h>

namespace test {
namespace {

__global__ void spin(const volatile int* is_released) {
  while (*is_released == 0) {
  }
}

}  // namespace

spinning_kernel::spinning_kernel(const stint::cuda& gpu, stint::cuda::stream& on)
    : pinned_{gpu.allocate_host(sizeof(int))} {
  cudaLaunchConfig_t launch{};
  launch.gridDim = launch.blockDim = dim3{1};
  launch.stream = on.native_handle();
  stint::detail::check_cuda(cudaLaunchKernelEx(&launch, spin, flag()), "the spinning kernel");
}

}  // namespace test
