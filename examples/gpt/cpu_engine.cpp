#include "gpt/cpu_engine.hpp"

#include <cblas.h>

#include <algorithm>
#include <mutex>

#include <stint/metrics/mfu.hpp>

#include "gpt/model/loss_sum.ipp"
#include "gpt/model/model.ipp"
#include "gpt/model/optimizer.ipp"

namespace gpt {
namespace {

struct vector_lanes {
  static void each(std::size_t count, auto action) {
#pragma omp simd
    for (std::size_t i = 0; i < count; ++i) action(i);
  }

  static auto sum(std::size_t count, auto term) {
    decltype(term(0)) total = 0;
#pragma omp simd reduction(+ : total)
    for (std::size_t i = 0; i < count; ++i) total += term(i);
    return total;
  }

  static float largest(std::size_t count, auto term) {
    float most = term(0);
#pragma omp simd reduction(max : most)
    for (std::size_t i = 0; i < count; ++i) {
      const float value = term(i);
      most = value > most ? value : most;
    }
    return most;
  }
};

void multiply_now(matrices<float> a, matrices<float> b, matrices<float> c, float scale,
                  float keep) {
  // A serial OpenBLAS shares its scratch memory, unlocked, among all engines of a process.
  static std::mutex one_at_a_time;
  const std::scoped_lock lock{one_at_a_time};
  const auto op = [](bool transposed) { return transposed ? CblasTrans : CblasNoTrans; };
  const auto n = [](std::size_t size) { return static_cast<blasint>(size); };
  for (std::size_t i = 0; i < c.count; ++i) {
    cblas_sgemm(CblasRowMajor, op(a.transposed), op(b.transposed), n(c.rows), n(c.columns),
                n(a.columns), scale, a.data + i * a.step, n(a.stride), b.data + i * b.step,
                n(b.stride), keep, c.data + i * c.step, n(c.stride));
  }
}

}  // namespace

/// One thread, since each rank is a process.
cpu_engine::cpu_engine(int /*local_rank*/) { openblas_set_num_threads(1); }

double cpu_engine::peak_flops() {
  return stint::measure_peak_flops([](float* a, float* b, float* c, std::size_t n) {
    multiply_now({a, n, n}, {b, n, n}, {c, n, n}, 1, 1);
  });
}

// Each task works on a local copy of its kernel, which the compiler can keep in registers.

template <class Kernel>
void cpu_engine::for_each(std::size_t count, Kernel kernel) {
  stream_.enqueue([=] { vector_lanes::each(count, kernel); });
}

template <class Kernel>
void cpu_engine::for_each_row(std::size_t rows, Kernel kernel) {
  stream_.enqueue([=] {
    const auto local = kernel;
    for (std::size_t row = 0; row < rows; ++row) local(vector_lanes{}, row);
  });
}

template <class Term>
void cpu_engine::sum_columns(std::size_t rows, std::size_t columns, Term term, float* sums) {
  for_each(columns, kernels::clear<float>{sums});
  for_each_row(rows, [=](vector_lanes /*team*/, std::size_t row) {
    vector_lanes::each(columns, [&](std::size_t i) { sums[i] += term(row * columns + i); });
  });
}

void cpu_engine::multiply(matrices<real> a, matrices<real> b, matrices<float> c, float scale,
                          float keep) {
  stream_.enqueue([=] { multiply_now(a, b, c, scale, keep); });
}

template class model<cpu_engine>;
template class adamw<cpu_engine>;
template class loss_sum<cpu_engine>;

}  // namespace gpt
