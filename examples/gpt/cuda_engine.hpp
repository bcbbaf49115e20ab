#pragma once

#include <cstddef>
#include <memory>

#include <stint/comm/nccl.hpp>

#include "gpt/model/parts.hpp"

struct cublasContext;

namespace gpt {

/// The counterpart of `cpu_engine`. Products take BF16 and sum in fp32, through cuBLAS.
class cuda_engine {
 public:
  using communicator = stint::nccl;
  using device_type = stint::cuda;
  using real = stint::bfloat16;

  explicit cuda_engine(int local_rank);

  const device_type& device() const { return gpu_; }
  device_type::stream& stream() { return stream_; }

  /// Dense BF16, as published. 0 for a GPU that it does not know.
  double peak_flops() const;

  template <class Kernel>
  void for_each(std::size_t count, Kernel kernel);

  template <class Kernel>
  void for_each_row(std::size_t rows, Kernel kernel);

  template <class Term>
  void sum_columns(std::size_t rows, std::size_t columns, Term term, float* sums);

  template <class Out>
  void multiply(matrices<real> a, matrices<real> b, matrices<Out> c, float scale = 1,
                float keep = 0);

 private:
  template <class Kernel>
  void launch(void (*entry)(std::size_t, Kernel), std::size_t count, std::size_t per_block,
              Kernel kernel);
  void check(int cublas_status, const char* call);

  device_type gpu_;
  device_type::stream stream_{gpu_};
  stint::buffer<std::byte> workspace_{gpu_, std::size_t{32} << 20U};
  stint::buffer<float> column_parts_{gpu_, std::size_t{1} << 20U};
  std::shared_ptr<cublasContext> cublas_;
};

}  // namespace gpt
