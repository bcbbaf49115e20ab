#include <cublas_v2.h>
#include <cuda_runtime.h>

#include <algorithm>
#include <concepts>
#include <functional>
#include <string>

#include <stint/metrics/mfu.hpp>
#include <stint/parallel/cuda_kernels.cuh>

#include "gpt/cuda_engine.hpp"
#include "gpt/model/loss_sum.ipp"
#include "gpt/model/model.ipp"
#include "gpt/model/optimizer.ipp"

namespace gpt {
namespace {

constexpr unsigned block_threads = 256;

__device__ std::size_t thread_index() { return std::size_t{blockIdx.x} * blockDim.x + threadIdx.x; }
__device__ std::size_t thread_count() { return std::size_t{gridDim.x} * blockDim.x; }

/// Combines every `stride`th term from `first` up to `end` into `result`, in their order. nvcc does
/// not unroll a loop of unknown stride, and a thread would then wait for each load before the next.
template <class T>
__device__ T fold(std::size_t first, std::size_t end, std::size_t stride, auto term, T result,
                  auto combine) {
  constexpr std::size_t unrolled = 8;
  auto i = first;
  for (; i + (unrolled - 1) * stride < end; i += unrolled * stride) {
    for (std::size_t k = 0; k < unrolled; ++k) result = combine(result, term(i + k * stride));
  }
  for (; i < end; i += stride) result = combine(result, term(i));
  return result;
}

struct warp {
  __device__ static std::size_t lanes() { return static_cast<std::size_t>(warpSize); }

  __device__ static void each(std::size_t count, auto action) {
    for (auto i = threadIdx.x % lanes(); i < count; i += lanes()) action(i);
  }

  /// Every lane gets the same bits.
  template <class T>
  __device__ static T reduce(std::size_t count, auto term, T result, auto combine) {
    result = fold(threadIdx.x % lanes(), count, lanes(), term, result, combine);
    for (int gap = warpSize / 2; gap > 0; gap /= 2) {
      result = combine(result, __shfl_xor_sync(~0U, result, gap));
    }
    return result;
  }

  __device__ static auto sum(std::size_t count, auto term) {
    using T = decltype(term(0));
    return reduce(count, term, T{}, std::plus{});
  }

  __device__ static float largest(std::size_t count, auto term) {
    return reduce(count, term, -3e38F, [](float a, float b) { return a > b ? a : b; });
  }
};

template <class Kernel>
__global__ void over_elements(std::size_t count, Kernel kernel) {
  for (auto i = thread_index(); i < count; i += thread_count()) kernel(i);
}

template <class Kernel>
__global__ void over_rows(std::size_t rows, Kernel kernel) {
  const auto warps = thread_count() / warp::lanes();
  for (auto row = thread_index() / warp::lanes(); row < rows; row += warps) kernel(warp{}, row);
}

/// Sums every `slices`th row, for each of that many starts. Atomics would not be repeatable.
template <class Term>
struct sum_slices {
  Term term;
  std::size_t rows, columns, slices;
  float* sums;

  __device__ void operator()(std::size_t index) const {
    sums[index] = fold(index, rows * columns, slices * columns, term, 0.0F, std::plus{});
  }
};

}  // namespace

cuda_engine::cuda_engine(int local_rank)
    : gpu_{stint::with_kernels(stint::cuda::for_local_rank(local_rank))} {
  cublasHandle_t handle = nullptr;
  check(cublasCreate(&handle), "cublasCreate");
  cublas_.reset(handle, cublasDestroy);
  check(cublasSetStream(handle, stream_.native_handle()), "cublasSetStream");
  // With a workspace of its own it allocates nothing in a step.
  check(cublasSetWorkspace(handle, workspace_.data(), workspace_.size()), "cublasSetWorkspace");
  check(cublasSetMathMode(handle, CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION),
        "cublasSetMathMode");
}

double cuda_engine::peak_flops() const {
  cudaDeviceProp properties{};
  cudaGetDeviceProperties(&properties, gpu_.ordinal());
  return stint::peak_flops(properties.name).value_or(0);
}

void cuda_engine::check(int cublas_status, const char* call) {
  if (cublas_status == CUBLAS_STATUS_SUCCESS) return;
  stream_.synchronize();  // Throws `fatal_error` if the cause is a lost GPU.
  throw stint::error{std::string{call} + ": " +
                     cublasGetStatusString(static_cast<cublasStatus_t>(cublas_status))};
}

template <class Kernel>
void cuda_engine::launch(void (*entry)(std::size_t, Kernel), std::size_t count,
                         std::size_t per_block, Kernel kernel) {
  cudaLaunchConfig_t config{};
  config.gridDim =
      dim3{static_cast<unsigned>(std::min<std::size_t>(count / per_block + 1, 1 << 16))};
  config.blockDim = dim3{block_threads};
  config.stream = stream_.native_handle();
  const auto status = cudaLaunchKernelEx(&config, entry, count, kernel);
  if (status == cudaSuccess) return;
  stream_.synchronize();
  throw stint::error{std::string{"a kernel did not start: "} + cudaGetErrorString(status)};
}

template <class Kernel>
void cuda_engine::for_each(std::size_t count, Kernel kernel) {
  launch(over_elements<Kernel>, count, 2 * block_threads, kernel);
}

template <class Kernel>
void cuda_engine::for_each_row(std::size_t rows, Kernel kernel) {
  launch(over_rows<Kernel>, rows, block_threads / 32, kernel);
}

template <class Term>
void cuda_engine::sum_columns(std::size_t rows, std::size_t columns, Term term, float* sums) {
  const auto slices = std::min({column_parts_.size() / columns, rows / 16, std::size_t{256}});
  // The sums are few and long, so each gets a thread of its own.
  const auto run = [&]<class Kernel>(Kernel kernel) {
    launch(over_elements<Kernel>, kernel.slices * columns, block_threads, kernel);
  };
  if (slices <= 1) return run(sum_slices<Term>{term, rows, columns, 1, sums});
  float* parts = column_parts_.data();
  run(sum_slices<Term>{term, rows, columns, slices, parts});
  run(sum_slices<kernels::element<float>>{{parts}, slices, columns, 1, sums});
}

/// cuBLAS is column-major, so it is asked for the transpose: b's times a's.
template <class Out>
void cuda_engine::multiply(matrices<real> a, matrices<real> b, matrices<Out> c, float scale,
                           float keep) {
  const auto op = [](bool transposed) { return transposed ? CUBLAS_OP_T : CUBLAS_OP_N; };
  const auto n = [](std::size_t size) { return static_cast<int>(size); };
  const auto far = [](std::size_t step) { return static_cast<long long>(step); };
  const auto out = std::same_as<Out, float> ? CUDA_R_32F : CUDA_R_16BF;
  check(cublasGemmStridedBatchedEx(cublas_.get(), op(b.transposed), op(a.transposed), n(c.columns),
                                   n(c.rows), n(a.columns), &scale, b.data, CUDA_R_16BF,
                                   n(b.stride), far(b.step), a.data, CUDA_R_16BF, n(a.stride),
                                   far(a.step), &keep, c.data, out, n(c.stride), far(c.step),
                                   n(c.count), CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT),
        "cublasGemmStridedBatchedEx");
}

template class model<cuda_engine>;
template class adamw<cuda_engine>;
template class loss_sum<cuda_engine>;

}  // namespace gpt
