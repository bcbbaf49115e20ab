// cuBLAS's batched GEMM, for BF16 inputs and fp32 sums.
#include <cublas_v2.h>

#include <algorithm>
#include <cstdint>
#include <vector>

#include <stint/core/half.hpp>

#include "memory.hpp"
#include "script.hpp"
#include "streams.hpp"

struct cublasContext {
  int device = doubles::current_device();
  cudaStream_t stream = nullptr;
};

using namespace doubles;

namespace {

constexpr const char* gemm = "cublasGemmStridedBatchedEx";

/// A batch of column-major matrices, with the rows and columns that they have in the product.
class operand {
 public:
  operand(const void* data, cudaDataType type, cublasOperation_t op, int rows, int columns,
          int leading, long long stride)
      : data_{data},
        wide_{type == CUDA_R_32F},
        transposed_{op != CUBLAS_OP_N},
        rows_{std::size_t(rows)},
        columns_{std::size_t(columns)},
        leading_{std::size_t(leading)},
        stride_{std::size_t(stride)} {
    require(wide_ || type == CUDA_R_16BF, gemm, "the doubles have only BF16 and fp32");
    require(rows > 0 && columns > 0, gemm, "the doubles take no empty matrix");
    require(leading >= (transposed_ ? columns : rows), gemm, "a leading dimension is too small");
    require(reinterpret_cast<std::uintptr_t>(data) % width() == 0, gemm, "a matrix is misaligned");
  }

  std::vector<float> load(std::size_t index) const {
    std::vector<float> values;
    visit(index, [&](const auto& element) { values.push_back(static_cast<float>(element)); });
    return values;
  }

  void store(std::size_t index, const std::vector<float>& values) const {
    visit(index, [next = values.begin()]<class T>(T& element) mutable { element = T{*next++}; });
  }

 private:
  std::size_t width() const { return wide_ ? sizeof(float) : sizeof(stint::bfloat16); }

  std::size_t at(std::size_t row, std::size_t column) const {
    return transposed_ ? row * leading_ + column : column * leading_ + row;
  }

  template <class Visit>
  void visit(std::size_t index, Visit action) const {
    const auto* start = static_cast<const std::byte*>(data_) + index * stride_ * width();
    auto* bytes = contents_of(start, (at(rows_ - 1, columns_ - 1) + 1) * width(), gemm).data();
    for (std::size_t column = 0; column < columns_; ++column) {
      for (std::size_t row = 0; row < rows_; ++row) {
        wide_ ? action(reinterpret_cast<float*>(bytes)[at(row, column)])
              : action(reinterpret_cast<stint::bfloat16*>(bytes)[at(row, column)]);
      }
    }
  }

  const void* data_;
  bool wide_;
  bool transposed_;
  std::size_t rows_, columns_, leading_, stride_;
};

/// c = alpha ab + beta c, without reading c if beta is 0.
void multiply(const std::vector<float>& a, const std::vector<float>& b, std::vector<float>& c,
              std::size_t rows, float alpha, float beta) {
  const auto depth = a.size() / rows;
  for (auto& each : c) each = beta == 0 ? 0 : beta * each;
  for (std::size_t column = 0; column < c.size() / rows; ++column) {
    for (std::size_t k = 0; k < depth; ++k) {
      const float factor = alpha * b[column * depth + k];
      for (std::size_t row = 0; row < rows; ++row) {
        c[column * rows + row] += factor * a[k * rows + row];
      }
    }
  }
}

}  // namespace

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)

cublasStatus_t cublasCreate(cublasHandle_t* made) {
  note("device-wide cublasCreate");
  *made = new cublasContext;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasDestroy(cublasHandle_t handle) {
  synchronize_device(__func__);
  delete handle;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSetStream(cublasHandle_t handle, cudaStream_t stream) {
  handle->stream = stream;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSetWorkspace(cublasHandle_t /*handle*/, void* start, std::size_t bytes) {
  contents_of(start, bytes, __func__);
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSetMathMode(cublasHandle_t /*handle*/, cublasMath_t /*mode*/) {
  return CUBLAS_STATUS_SUCCESS;
}

const char* cublasGetStatusString(cublasStatus_t /*status*/) { return "execution failed"; }

cublasStatus_t cublasGemmStridedBatchedEx(
    cublasHandle_t handle, cublasOperation_t op_a, cublasOperation_t op_b, int m, int n, int k,
    const void* alpha, const void* a, cudaDataType type_a, int lda, long long stride_a,
    const void* b, cudaDataType type_b, int ldb, long long stride_b, const void* beta, void* c,
    cudaDataType type_c, int ldc, long long stride_c, int count, cublasComputeType_t compute,
    cublasGemmAlgo_t /*algorithm*/) {
  require(handle->device == current_device(), gemm, "the handle is not of the current device");
  require(type_a == CUDA_R_16BF && type_b == CUDA_R_16BF && compute == CUBLAS_COMPUTE_32F, gemm,
          "the doubles multiply only BF16, in fp32");
  require(count == 1 || stride_c != 0, gemm, "the outputs overlap");
  enqueue(handle->stream, gemm,
          [left = operand{a, type_a, op_a, m, k, lda, stride_a},
           right = operand{b, type_b, op_b, k, n, ldb, stride_b},
           out = operand{c, type_c, CUBLAS_OP_N, m, n, ldc, stride_c},
           scale = *static_cast<const float*>(alpha), keep = *static_cast<const float*>(beta), m,
           count, device = handle->device] {
            for (std::size_t i = 0; i < std::size_t(count); ++i) {
              auto sums = out.load(i);
              multiply(left.load(i), right.load(i), sums, std::size_t(m), scale, keep);
              if (number("WRONG_GEMM", -1) == device) sums.back() += 1;
              out.store(i, sums);
            }
          });
  return sticky_error() == cudaSuccess ? CUBLAS_STATUS_SUCCESS : CUBLAS_STATUS_EXECUTION_FAILED;
}

// NOLINTEND(readability-inconsistent-declaration-parameter-name)
