#pragma once

#include <cstddef>

#include <stint/comm/host.hpp>

#include "gpt/model/parts.hpp"

namespace gpt {

/// An engine queues the model's kernels and matrix products on one stream. This one runs them in
/// fp32 on the stream's thread, with OpenBLAS.
class cpu_engine {
 public:
  using communicator = stint::host;
  using device_type = stint::cpu;
  using real = float;

  explicit cpu_engine(int local_rank);

  static device_type device() { return {}; }
  device_type::stream& stream() { return stream_; }

  /// In FLOP/s, as measured.
  static double peak_flops();

  template <class Kernel>
  void for_each(std::size_t count, Kernel kernel);

  template <class Kernel>
  void for_each_row(std::size_t rows, Kernel kernel);

  /// `term` takes an index into the rows, laid one after another.
  template <class Term>
  void sum_columns(std::size_t rows, std::size_t columns, Term term, float* sums);

  /// c = scale * ab + keep * c
  void multiply(matrices<real> a, matrices<real> b, matrices<float> c, float scale = 1,
                float keep = 0);

 private:
  device_type::stream stream_;
};

}  // namespace gpt
