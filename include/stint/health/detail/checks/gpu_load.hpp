#pragma once

#include <fmt/core.h>
#include <strings.h>

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstring>
#include <functional>
#include <memory>
#include <string>

#include <stint/core/detail/posix.hpp>
#include <stint/core/error.hpp>
#include <stint/core/half.hpp>
#include <stint/health/detail/checks/check_target.hpp>
#include <stint/health/detail/checks/expectations.hpp>
#include <stint/health/detail/checks/known_product.hpp>
#include <stint/metrics/mfu.hpp>
#include <stint/topology/detail/discovery/shared_library.hpp>

// The active checks of GPUs, for `check_host`, and the parts of CUDA and cuBLAS that they call.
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

/// The checks that run work on each GPU's default stream: a known product, and copies.
///
/// Only large products and copies reach a GPU's real rates, but they take the host a good part of a
/// second to prepare and verify. So the quick checks use them only where a rate is expected.
class gpu_load {
 public:
  gpu_load(const check_target& target, bool is_full, const expectations& wanted)
      : target_{&target}, wanted_{&wanted}, is_full_{is_full} {}

  void check_gemm(check_result& result) const {
    on_each_gpu(result, [&](int ordinal) {
      const cublas_library blas;
      if (blas.multiply == nullptr) throw cannot_run{"cuBLAS is not installed"};
      void* handle = nullptr;
      if (blas.create(&handle) != 0) throw cannot_run{"cuBLAS cannot start"};
      const scope_exit destroy{[&] { blas.destroy(handle); }};
      double rate = 0;
      const std::size_t largest = is_full_ || wanted_->of("gpu_tflops") ? 4096 : 1024;
      // Larger, for as long as that is quick.
      for (std::size_t n = 64; n <= largest; n *= 4) {
        const double time = time_product(blas, handle, n);
        rate = known_product{n}.flops() / time;
        if (time > 1e-3 && n > 64) break;
      }
      wanted_->note_measured(
          result, "gpu_tflops", rate / 1e12,
          fmt::format("GPU {} is right at {:.3g} TFLOP/s in BF16", ordinal, rate / 1e12));
      if (const auto peak = peak_flops(model_of(ordinal)); is_full_ && peak && rate < *peak / 4) {
        result.note(check_status::warn, "that is under a quarter of its peak");
      }
    });
  }

  void check_bandwidth(check_result& result) const {
    on_each_gpu(result, [&](int ordinal) {
      const bool is_large = is_full_ || wanted_->of("hbm_gbyte") || wanted_->of("copy_gbyte");
      const std::size_t bytes = is_large ? 256 << 20 : 4 << 20;
      const auto source = pinned(bytes);
      const auto returned = pinned(bytes);
      const auto first = on_device(bytes);
      const auto second = on_device(bytes);
      fill_pattern({source.get(), bytes});
      const auto rate = [&](const auto& to, const auto& from) {
        return double(bytes) / 1e9 / time_of([&] { copy(to.get(), from.get(), bytes); });
      };
      const double up = rate(first, source);
      const double within = rate(second, first);
      const double down = rate(returned, second);
      if (std::memcmp(source.get(), returned.get(), bytes) != 0) {
        throw error{"data came back from its memory changed"};
      }
      wanted_->note_measured(
          result, "copy_gbyte", std::min(up, down),
          fmt::format("GPU {} takes {:.3g} GB/s and gives {:.3g}", ordinal, up, down));
      wanted_->note_measured(result, "hbm_gbyte", within,
                             fmt::format("it copies {:.3g} GB/s within its memory", within));
    });
  }

 private:
  /// The check cannot run, which says nothing against the GPU.
  struct cannot_run : error {
    using error::error;
  };

  void on_each_gpu(check_result& result, const std::function<void(int)>& check) const {
    int count = 0;
    if (cuda_.count == nullptr) return result.note(check_status::skipped, "CUDA is not installed");
    const int status = cuda_.count(&count);
    if (status == cuda_library::insufficient_driver || status == cuda_library::stub_library) {
      return result.note(check_status::skipped, "there is no driver for this CUDA");
    }
    if (status == cuda_library::no_device || (status == 0 && count == 0)) {
      return result.note(check_status::skipped, "CUDA finds no GPU");
    }
    if (status != 0) {
      return result.note(check_status::fail, fmt::format("CUDA cannot start: {} (error {})",
                                                         cuda_.explain(status), status));
    }
    for (int ordinal = 0; ordinal < count; ++ordinal) try {
        if (target_->ordinal.value_or(ordinal) != ordinal) continue;
        require(cuda_.choose(ordinal), "cudaSetDevice");
        check(ordinal);
      } catch (const cannot_run& obstacle) {
        result.note(check_status::skipped, fmt::format("GPU {}: {}", ordinal, obstacle.what()));
      } catch (const error& problem) {
        result.note(check_status::fail, fmt::format("GPU {}: {}", ordinal, problem.what()));
      }
  }

  void require(int status, const char* call) const {
    if (status == 0) return;
    cuda_.take_error();
    if (status == cuda_library::out_of_memory) throw cannot_run{"its memory is in use"};
    throw error{fmt::format("{}: {}", call, cuda_.explain(status))};
  }

  std::shared_ptr<std::byte> on_device(std::size_t bytes) const {
    void* memory = nullptr;
    require(cuda_.allocate(&memory, bytes), "cudaMalloc");
    return {static_cast<std::byte*>(memory), cuda_.release};
  }

  std::shared_ptr<std::byte> pinned(std::size_t bytes) const {
    const auto pages = map_huge_pages(bytes);
    require(cuda_.pin(pages.get(), bytes, 0), "cudaHostRegister");
    return {pages.get(), [pages, unpin = cuda_.unpin](std::byte* start) { unpin(start); }};
  }

  void copy(void* to, const void* from, std::size_t bytes) const {
    require(cuda_.copy(to, from, bytes, cuda_library::direction_by_address, nullptr), "a copy");
  }

  void synchronize() const { require(cuda_.synchronize(nullptr), "its work"); }

  /// The seconds that the GPU takes for each of so many launches in a row, by its own clock.
  double mean_time_of(const std::function<void()>& launch, int launches) const {
    const auto make_event = [&] {
      void* event = nullptr;
      require(cuda_.make_event(&event, 0), "cudaEventCreateWithFlags");
      return std::shared_ptr<void>{event, cuda_.free_event};
    };
    const auto start = make_event();
    const auto end = make_event();
    launch();  // It keeps the GPU busy while the host queues the first that counts.
    require(cuda_.record(start.get(), nullptr), "cudaEventRecord");
    for (int each = 0; each < launches; ++each) launch();
    require(cuda_.record(end.get(), nullptr), "cudaEventRecord");
    synchronize();
    float milliseconds = 0;
    require(cuda_.milliseconds_between(&milliseconds, start.get(), end.get()),
            "cudaEventElapsedTime");
    return std::max(milliseconds / 1e3 / launches, 1e-9);
  }

  /// The seconds for one launch, measured over as many as fit into a few milliseconds.
  double time_of(const std::function<void()>& launch) const {
    const double once = mean_time_of(launch, 1);
    const auto launches = static_cast<int>(std::min((is_full_ ? 50e-3 : 5e-3) / once, 100.0));
    return launches > 1 ? std::min(once, mean_time_of(launch, launches)) : once;
  }

  /// Throws if the product is wrong.
  double time_product(const cublas_library& blas, void* handle, std::size_t n) const {
    const known_product problem{n};
    const auto count = problem.elements();
    const auto staged = pinned(count * sizeof(float));
    const auto operands = on_device(count * sizeof(float));
    const auto product = on_device(count * sizeof(float));
    auto* halves = reinterpret_cast<bfloat16*>(staged.get());
    problem.fill(0, std::span{halves, count});
    problem.fill(1, std::span{halves + count, count});
    copy(operands.get(), halves, count * sizeof(float));
    const double time = time_of([&] {
      using use = cuda_library;
      const int size = static_cast<int>(n);
      const float one = 1;
      const float zero = 0;
      // cuBLAS is column-major, so the right matrix comes first.
      if (blas.multiply(handle, 0, 0, size, size, size, &one, operands.get() + 2 * count, use::bf16,
                        size, 0, operands.get(), use::bf16, size, 0, &zero, product.get(),
                        use::fp32, size, 0, 1, use::sum_in_fp32, use::any_algorithm) != 0) {
        synchronize();
        throw cannot_run{"cuBLAS refuses a product in BF16"};
      }
    });
    copy(staged.get(), product.get(), count * sizeof(float));
    synchronize();
    if (const auto fault = problem.fault_in({reinterpret_cast<float*>(staged.get()), count})) {
      throw error{*fault};
    }
    return time;
  }

  std::string model_of(int ordinal) const {
    std::array<char, 32> address{};
    if (cuda_.address != nullptr) cuda_.address(address.data(), address.size(), ordinal);
    for (const auto& each : target_->machine.gpus) {
      if (::strcasecmp(each.pci.address.c_str(), address.data()) == 0) return each.model;
    }
    return {};
  }

  const check_target* target_;
  const expectations* wanted_;
  bool is_full_;
  cuda_library cuda_;
};

}  // namespace stint::detail
