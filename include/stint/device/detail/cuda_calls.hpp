#pragma once

#include <cuda_runtime_api.h>

#include <algorithm>
#include <array>
#include <string>

#include <stint/core/error.hpp>

static_assert(CUDART_VERSION >= 12020, "stint needs CUDA 12.2 or later");

// Helpers for calling the CUDA runtime from the library's threads, and for turning its errors into
// exceptions.
namespace stint::detail {

/// Whether the process has lost its CUDA context for good.
inline bool is_sticky(cudaError_t status) {
  // As numbers, because CUDA 12.2 has no names for the last two: Contained and TensorMemoryLeak.
  constexpr auto sticky = std::to_array<int>(
      {cudaErrorECCUncorrectable, cudaErrorNvlinkUncorrectable, cudaErrorIllegalAddress,
       cudaErrorLaunchTimeout, cudaErrorAssert, cudaErrorHardwareStackError,
       cudaErrorIllegalInstruction, cudaErrorMisalignedAddress, cudaErrorInvalidAddressSpace,
       cudaErrorInvalidPc, cudaErrorLaunchFailure, cudaErrorMpsClientTerminated,
       cudaErrorExternalDevice, cudaErrorUnknown, 226, 721});
  return std::ranges::count(sticky, static_cast<int>(status)) > 0;
}

inline void check_cuda(cudaError_t status, const char* call) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // Or the framework's next check would take this error for its own.
  const auto problem = std::string{call} + ": " + cudaGetErrorString(status);
  if (is_sticky(status)) throw fatal_error{"the GPU is lost to this process: " + problem};
  throw error{problem};
}

/// Lets this thread call CUDA, for a scope, without ruining another thread's graph capture, as a
/// query, a wait or an allocation would in the default mode. It sets the GPU first: a new thread
/// would otherwise make a context on GPU 0, and take 500 MiB of its memory.
class outside_capture {
 public:
  explicit outside_capture(int ordinal) {
    cudaSetDevice(ordinal);
    cudaThreadExchangeStreamCaptureMode(&mode_);
  }

  outside_capture(const outside_capture&) = delete;
  outside_capture& operator=(const outside_capture&) = delete;
  ~outside_capture() { cudaThreadExchangeStreamCaptureMode(&mode_); }

 private:
  cudaStreamCaptureMode mode_ = cudaStreamCaptureModeRelaxed;
};

}  // namespace stint::detail
