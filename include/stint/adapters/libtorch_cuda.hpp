#pragma once

#include <c10/cuda/CUDAStream.h>

#include <stint/adapters/libtorch.hpp>
#include <stint/comm/nccl.hpp>

// Lets a `libtorch::replica` belong to a `job<nccl>`.
template <>
struct stint::detail::libtorch_device_traits<stint::cuda> {
  static torch::Device device(const cuda& gpu) {
    return {torch::kCUDA, static_cast<torch::DeviceIndex>(gpu.ordinal())};
  }

  static cuda::stream current_stream(const cuda& gpu) {
    return {gpu, c10::cuda::getCurrentCUDAStream(device(gpu).index()).stream()};
  }

  static bool is_current(const cuda& gpu, const cuda::stream& stream) {
    return current_stream(gpu).native_handle() == stream.native_handle();
  }
};
