#pragma once

#include <cuda_runtime_api.h>
#include <nvtx3/nvToolsExt.h>

#include <memory>
#include <optional>
#include <string>
#include <type_traits>

#include <stint/core/detail/numa.hpp>
#include <stint/core/detail/posix.hpp>
#include <stint/core/environment.hpp>
#include <stint/core/registration.hpp>
#include <stint/core/time.hpp>
#include <stint/device/detail/cuda_calls.hpp>
#include <stint/device/device.hpp>

namespace stint {
namespace detail {
class digest_terms;
struct array_op;
}  // namespace detail

/// One NVIDIA GPU as a `device`. Part of the `nccl` component.
///
/// Calls make it the calling thread's current device. They throw `fatal_error` once a sticky error
/// has ruined the process's CUDA context.
class cuda {
 public:
  class stream;
  class event;
  class stamp;
  using digest_kernel = void (*)(const detail::digest_terms&, std::uint64_t*, stream&);
  using array_kernels = void (*)(const detail::array_op&, stream&);

  /// `with_digests` and `with_kernels` supply the kernels.
  explicit cuda(int ordinal, digest_kernel kernel = nullptr, array_kernels ops = nullptr)
      : ordinal_{ordinal}, digests_{kernel}, array_ops_{ops} {}

  /// The visible GPU of that number, or the only one, as when a scheduler assigns them. Throws
  /// `config_error` if there is none. Only processes that set NCCL_HOSTID may share GPUs.
  static cuda for_local_rank(int local_rank) {
    int count = 0;
    const auto status = cudaGetDeviceCount(&count);
    if (status != cudaSuccess || count == 0) {
      throw config_error{"this program needs an NVIDIA GPU, but " + why_no_gpu(status)};
    }
    const bool shares = count == 1 || environment::of_process().text("NCCL_HOSTID");
    if (local_rank < 0 || (local_rank >= count && !shares)) {
      throw config_error{"there is no GPU for local rank " + std::to_string(local_rank) + ": " +
                         std::to_string(count) +
                         " are visible, and each rank and each spare needs its own"};
    }
    const cuda chosen{local_rank % count};
    chosen.make_current();
    return chosen;
  }

  int ordinal() const { return ordinal_; }
  digest_kernel digests() const { return digests_; }
  array_kernels array_ops() const { return array_ops_; }

  void make_current() const { detail::check_cuda(cudaSetDevice(ordinal_), "cudaSetDevice"); }

  std::shared_ptr<std::byte> allocate(std::size_t bytes) const {
    void* memory = nullptr;
    call_unrelated("cudaMalloc", [&] { return cudaMalloc(&memory, bytes); });
    return {static_cast<std::byte*>(memory), [ordinal = ordinal_](std::byte* owned) {
              const detail::outside_capture unrelated{ordinal};
              cudaFree(owned);
            }};
  }

  std::shared_ptr<std::byte> allocate_host(std::size_t bytes) const {
    if (bytes == 0) return nullptr;
    bytes = detail::round_up(bytes, detail::page_size());
    const auto pages = detail::map_huge_pages(bytes);
    detail::bind_to_cpu_nodes({pages.get(), bytes}, host_node());
    const auto pinned = std::make_shared<registration>(pin({pages.get(), bytes}));
    return {pages.get(), [pages, pinned](std::byte* /*start*/) { pinned->reset(); }};
  }

  /// The NUMA node of the processor that is nearest to this GPU.
  std::optional<int> host_node() const {
    return detail::nearest_node_with_cpus(attribute(cudaDevAttrHostNumaId, -1));
  }

  [[nodiscard]] registration pin(std::span<std::byte> pages) const {
    // Where the GPU uses the host's page tables, as on Grace, cudaHostRegister locks nothing.
    // If RLIMIT_MEMLOCK forbids this, the pages can be swapped out, which costs only speed.
    if (attribute(cudaDevAttrPageableMemoryAccessUsesHostPageTables, 0) != 0)
      ::mlock(pages.data(), pages.size());
    detail::touch(pages);  // Here, since pinning holds a lock of the driver's.
    call_unrelated("cudaHostRegister", [&] {
      return cudaHostRegister(pages.data(), pages.size(), cudaHostRegisterPortable);
    });
    return registration{[pages, ordinal = ordinal_] {
      const detail::outside_capture unrelated{ordinal};
      cudaHostUnregister(pages.data());
      ::munlock(pages.data(), pages.size());
    }};
  }

  void copy(void* to, const void* from, std::size_t bytes, stream& on) const;

  /// Whether that address is in a GPU's memory.
  bool holds(const void* address) const {
    cudaPointerAttributes found{};
    call("cudaPointerGetAttributes", [&] { return cudaPointerGetAttributes(&found, address); });
    return found.type == cudaMemoryTypeDevice;
  }

  /// An NVTX range on the calling thread.
  [[nodiscard]] static registration trace(const char* name) {
    nvtxRangePushA(name);
    return registration{[] { nvtxRangePop(); }};
  }

 private:
  static std::string why_no_gpu(cudaError_t status) {
    int driver = 0;
    cudaDriverGetVersion(&driver);
    if (driver == 0) return "no NVIDIA driver is installed";
    if (status == cudaSuccess || status == cudaErrorNoDevice) {
      return "none is visible; check CUDA_VISIBLE_DEVICES and what the scheduler granted";
    }
    return std::string{"CUDA cannot start: "} + cudaGetErrorString(status);
  }

  int attribute(cudaDeviceAttr name, int otherwise) const {
    if (cudaDeviceGetAttribute(&otherwise, name, ordinal_) != cudaSuccess) cudaGetLastError();
    return otherwise;
  }

  template <class Call>
  void call(const char* name, Call action) const {
    make_current();
    detail::check_cuda(action(), name);
  }

  /// For calls that would otherwise ruin a graph capture on another stream.
  template <class Call>
  void call_unrelated(const char* name, Call action) const {
    const detail::outside_capture unrelated{ordinal_};
    call(name, action);
  }

  /// Destroys a stream or an event, from any thread.
  template <auto Destroy>
  struct deleter {
    int ordinal = 0;

    void operator()(auto* handle) const noexcept {
      cudaSetDevice(ordinal);
      Destroy(handle);
    }
  };

  int ordinal_;
  digest_kernel digests_;
  array_kernels array_ops_;
};

class cuda::stream {
 public:
  /// A new stream that does not synchronise with the default one.
  explicit stream(const cuda& gpu) : gpu_{gpu} {
    gpu.call("cudaStreamCreateWithFlags",
             [&] { return cudaStreamCreateWithFlags(&handle_, cudaStreamNonBlocking); });
    owned_ = {handle_, {gpu.ordinal()}};
  }

  /// Borrows a framework's stream.
  stream(const cuda& gpu, cudaStream_t borrowed) : gpu_{gpu}, handle_{borrowed} {}

  cudaStream_t native_handle() const { return handle_; }

  void wait(const event& point) const;

  void synchronize() const {
    gpu_.call_unrelated("cudaStreamSynchronize", [&] { return cudaStreamSynchronize(handle_); });
  }

  /// Whether work goes into a graph instead of running.
  bool is_capturing() const {
    auto status = cudaStreamCaptureStatusNone;
    gpu_.call("cudaStreamIsCapturing", [&] { return cudaStreamIsCapturing(handle_, &status); });
    return status != cudaStreamCaptureStatusNone;
  }

 private:
  cuda gpu_;
  cudaStream_t handle_ = nullptr;
  std::unique_ptr<std::remove_pointer_t<cudaStream_t>, deleter<cudaStreamDestroy>> owned_;
};

/// A CUDA event without timing. A thread that waits for it sleeps.
class cuda::event {
 public:
  explicit event(const cuda& gpu) : event{gpu, cudaEventDisableTiming | cudaEventBlockingSync} {}

  cudaEvent_t native_handle() const { return handle_.get(); }

  void record(stream& on) const {
    gpu_.call("cudaEventRecord",
              [&] { return cudaEventRecord(native_handle(), on.native_handle()); });
  }

  bool passed() const {
    auto status = cudaSuccess;
    gpu_.call_unrelated("cudaEventQuery", [&] {
      status = cudaEventQuery(native_handle());
      return status == cudaErrorNotReady ? cudaSuccess : status;
    });
    return status == cudaSuccess;
  }

  void synchronize() const {
    gpu_.call_unrelated("cudaEventSynchronize",
                        [&] { return cudaEventSynchronize(native_handle()); });
  }

 private:
  friend stamp;

  event(const cuda& gpu, unsigned flags) : gpu_{gpu} {
    cudaEvent_t handle = nullptr;
    gpu.call("cudaEventCreateWithFlags", [&] { return cudaEventCreateWithFlags(&handle, flags); });
    handle_ = {handle, {gpu.ordinal()}};
  }

  cuda gpu_;
  std::unique_ptr<std::remove_pointer_t<cudaEvent_t>, deleter<cudaEventDestroy>> handle_;
};

/// The time at which a stream gets to a point.
class cuda::stamp {
 public:
  explicit stamp(const cuda& gpu) : point_{gpu, cudaEventDefault} {}

  void record(stream& on) const { point_.record(on); }

  /// The stream must have got past both.
  seconds since(const stamp& earlier) const {
    float milliseconds = 0;
    point_.gpu_.call_unrelated("cudaEventElapsedTime", [&] {
      return cudaEventElapsedTime(&milliseconds, earlier.point_.native_handle(),
                                  point_.native_handle());
    });
    return seconds{milliseconds / 1e3};
  }

 private:
  event point_;
};

inline void cuda::stream::wait(const event& point) const {
  gpu_.call("cudaStreamWaitEvent",
            [&] { return cudaStreamWaitEvent(handle_, point.native_handle(), 0); });
}

inline void cuda::copy(void* to, const void* from, std::size_t bytes, stream& on) const {
  if (bytes == 0) return;
  call("cudaMemcpyAsync",
       [&] { return cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, on.native_handle()); });
}

static_assert(device<cuda>);

}  // namespace stint
