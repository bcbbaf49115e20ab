#pragma once

#include <cuda_runtime_api.h>

#include <memory>
#include <string>
#include <type_traits>

#include <stint/core/error.hpp>
#include <stint/device/device.hpp>

namespace stint {
namespace detail {

inline void check_cuda(cudaError_t status, const char* call) {
  if (status != cudaSuccess) throw error{std::string{call} + ": " + cudaGetErrorString(status)};
}

}  // namespace detail

/// One GPU. Part of the `nccl` component.
class cuda {
 public:
  class stream;
  class event;

  explicit cuda(int ordinal) : ordinal_{ordinal} {}

  /// Picks among the visible GPUs and makes the choice current on this thread.
  static cuda for_local_rank(int local_rank) {
    int count = 0;
    const auto status = cudaGetDeviceCount(&count);
    if (status != cudaSuccess || count == 0) {
      throw config_error{std::string{"this program needs an NVIDIA GPU and its driver: "} +
                         cudaGetErrorString(status == cudaSuccess ? cudaErrorNoDevice : status)};
    }
    const cuda chosen{local_rank % count};
    chosen.make_current();
    return chosen;
  }

  int ordinal() const { return ordinal_; }

  void make_current() const { detail::check_cuda(cudaSetDevice(ordinal_), "cudaSetDevice"); }

  std::shared_ptr<std::byte> allocate(std::size_t bytes) const {
    make_current();
    void* memory = nullptr;
    detail::check_cuda(cudaMalloc(&memory, bytes), "cudaMalloc");
    return {static_cast<std::byte*>(memory), [](std::byte* owned) { cudaFree(owned); }};
  }

  std::shared_ptr<std::byte> allocate_host(std::size_t bytes) const {
    make_current();
    void* memory = nullptr;
    detail::check_cuda(cudaMallocHost(&memory, bytes), "cudaMallocHost");
    return {static_cast<std::byte*>(memory), [](std::byte* owned) { cudaFreeHost(owned); }};
  }

  void copy(void* to, const void* from, std::size_t bytes, stream& on) const;

 private:
  int ordinal_;
};

class cuda::stream {
 public:
  /// A new stream that does not synchronise with the default one.
  explicit stream(const cuda& gpu) : gpu_{gpu} {
    gpu.make_current();
    detail::check_cuda(cudaStreamCreateWithFlags(&handle_, cudaStreamNonBlocking),
                       "cudaStreamCreateWithFlags");
    owned_.reset(handle_);
  }

  /// Borrows a framework's stream.
  stream(const cuda& gpu, cudaStream_t borrowed) : gpu_{gpu}, handle_{borrowed} {}

  cudaStream_t native_handle() const { return handle_; }

  void wait(const event& point) const;

  void synchronize() const {
    gpu_.make_current();
    detail::check_cuda(cudaStreamSynchronize(handle_), "cudaStreamSynchronize");
  }

 private:
  struct destroy {
    void operator()(cudaStream_t handle) const noexcept { cudaStreamDestroy(handle); }
  };

  cuda gpu_;
  cudaStream_t handle_ = nullptr;
  std::unique_ptr<std::remove_pointer_t<cudaStream_t>, destroy> owned_;
};

class cuda::event {
 public:
  explicit event(const cuda& gpu) : gpu_{gpu} {
    gpu.make_current();
    cudaEvent_t handle = nullptr;
    detail::check_cuda(cudaEventCreateWithFlags(&handle, cudaEventDisableTiming),
                       "cudaEventCreateWithFlags");
    handle_.reset(handle);
  }

  cudaEvent_t native_handle() const { return handle_.get(); }

  void record(stream& on) const {
    gpu_.make_current();
    detail::check_cuda(cudaEventRecord(native_handle(), on.native_handle()), "cudaEventRecord");
  }

  bool passed() const {
    gpu_.make_current();
    const auto status = cudaEventQuery(native_handle());
    if (status != cudaErrorNotReady) detail::check_cuda(status, "cudaEventQuery");
    return status == cudaSuccess;
  }

  void synchronize() const {
    gpu_.make_current();
    detail::check_cuda(cudaEventSynchronize(native_handle()), "cudaEventSynchronize");
  }

 private:
  struct destroy {
    void operator()(cudaEvent_t handle) const noexcept { cudaEventDestroy(handle); }
  };

  cuda gpu_;
  std::unique_ptr<std::remove_pointer_t<cudaEvent_t>, destroy> handle_;
};

inline void cuda::stream::wait(const event& point) const {
  gpu_.make_current();
  detail::check_cuda(cudaStreamWaitEvent(handle_, point.native_handle(), 0), "cudaStreamWaitEvent");
}

inline void cuda::copy(void* to, const void* from, std::size_t bytes, stream& on) const {
  make_current();
  detail::check_cuda(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, on.native_handle()),
                     "cudaMemcpyAsync");
}

static_assert(device<cuda>);

}  // namespace stint
