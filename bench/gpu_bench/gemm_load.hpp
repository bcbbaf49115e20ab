#pragma once

#include <cublas_v2.h>

#include <algorithm>
#include <memory>

#include "settings.hpp"

namespace gpu_bench {

/// BF16 products that keep the GPU busy for about one step. Their operands are random, since zeros
/// would draw less power and run at a higher clock.
class gemm_load {
 public:
  gemm_load(const settings& given, stream_type& stream)
      : side_{given.step >= stint::seconds{0.05} ? 8192 : 64}, matrices_{given.gpu, 2 * area()} {
    matrices_.write(stream, [](auto all) {
      for (std::size_t i = 0; auto& each : all) {
        each = stint::bfloat16{float(stint::detail::scramble(++i) % 255) / 128 - 1};
      }
    });
    cublasHandle_t handle = nullptr;
    require(cublasCreate(&handle) == CUBLAS_STATUS_SUCCESS, "cublasCreate");
    cublas_.reset(handle, cublasDestroy);
    cublasSetStream(handle, stream.native_handle());
    for (int attempt = 0; attempt < 4; ++attempt) {
      const auto took = time_taken([&] { enqueue(), stream.synchronize(); });
      products_ = std::max(1, static_cast<int>(products_ * (given.step / took)));
    }
  }

  void enqueue() const {
    const float one = 1;
    const float zero = 0;
    auto* in = matrices_.data();
    for (int i = 0; i < products_; ++i) {
      require(cublasGemmStridedBatchedEx(
                  cublas_.get(), CUBLAS_OP_T, CUBLAS_OP_N, side_, side_, side_, &one, in,
                  CUDA_R_16BF, side_, 0, in, CUDA_R_16BF, side_, 0, &zero, in + area(), CUDA_R_16BF,
                  side_, 0, 1, CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT) == CUBLAS_STATUS_SUCCESS,
              "a product");
    }
  }

 private:
  std::size_t area() const { return std::size_t(side_) * std::size_t(side_); }

  int side_;
  device_array<stint::bfloat16> matrices_;
  std::shared_ptr<cublasContext> cublas_;
  int products_ = 8;
};

}  // namespace gpu_bench
