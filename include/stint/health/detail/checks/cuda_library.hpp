#pragma once

#include <cstddef>
#include <string>

#include <stint/core/error.hpp>
#include <stint/topology/detail/discovery/shared_library.hpp>

namespace stint::detail {

/// The CUDA runtime's functions that `gpu_load` uses, loaded at run time so that a program built
/// without CUDA can still check a GPU. A library that the process has already loaded is preferred.
struct cuda_library {
  static constexpr int out_of_memory = 2;
  static constexpr int stub_library = 34;
  static constexpr int insufficient_driver = 35;  ///< Also if there is none.
  static constexpr int no_device = 100;
  static constexpr int direction_by_address = 4;
  static constexpr int fp32 = 0;
  static constexpr int bf16 = 14;
  static constexpr int sum_in_fp32 = 68;
  static constexpr int any_algorithm = -1;

  static shared_library with(const char* function, const std::string& name) {
    for (const auto& each : {name + ".so.13", name + ".so.12"}) {
      if (shared_library own{nullptr}; own.find(function).address != nullptr) return own;
      if (shared_library found{each.c_str()}) return found;
    }
    return shared_library{(name + ".so").c_str()};
  }

  shared_library runtime = with("cudaMalloc", "libcudart");
  int (*count)(int*) = runtime.find("cudaGetDeviceCount");
  int (*choose)(int) = runtime.find("cudaSetDevice");
  int (*address)(char*, int, int) = runtime.find("cudaDeviceGetPCIBusId");
  int (*allocate)(void**, std::size_t) = runtime.find("cudaMalloc");
  int (*release)(void*) = runtime.find("cudaFree");
  int (*pin)(void*, std::size_t, unsigned) = runtime.find("cudaHostRegister");
  int (*unpin)(void*) = runtime.find("cudaHostUnregister");
  int (*copy)(void*, const void*, std::size_t, int, void*) = runtime.find("cudaMemcpyAsync");
  int (*synchronize)(void*) = runtime.find("cudaStreamSynchronize");
  int (*make_event)(void**, unsigned) = runtime.find("cudaEventCreateWithFlags");
  int (*free_event)(void*) = runtime.find("cudaEventDestroy");
  int (*record)(void*, void*) = runtime.find("cudaEventRecord");
  int (*milliseconds_between)(float*, void*, void*) = runtime.find("cudaEventElapsedTime");
  int (*take_error)() = runtime.find("cudaGetLastError");
  const char* (*explain)(int) = runtime.find("cudaGetErrorString");
};

struct cublas_library {
  shared_library file = cuda_library::with("cublasCreate_v2", "libcublas");
  int (*create)(void**) = file.find("cublasCreate_v2");
  int (*destroy)(void*) = file.find("cublasDestroy_v2");
  int (*multiply)(void*, int, int, int, int, int, const void*, const void*, int, int, long long,
                  const void*, int, int, long long, const void*, void*, int, int, long long, int,
                  int, int) = file.find("cublasGemmStridedBatchedEx");
};

}  // namespace stint::detail
