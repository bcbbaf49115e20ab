#pragma once

#include <stint/core/config.hpp>
#include <stint/core/error.hpp>
#include <stint/device/cpu.hpp>
#include <stint/parallel/detail/array_op.hpp>

// Puts an `array_op` on a stream of the CPU or of a GPU.
namespace stint::detail {

STINT_INLINE void run_on_host(const array_op& op);

inline void enqueue(const array_op& op, const cpu& /*device*/, cpu::stream& on) {
  on.enqueue([op] { run_on_host(op); });
}

template <class Device>
  requires requires(const Device& gpu) { gpu.array_ops(); }
void enqueue(const array_op& op, const Device& gpu, typename Device::stream& on) {
  if (gpu.array_ops() == nullptr) {
    throw config_error{
        "the parallel components need their kernels: give the job stint::with_kernels(gpu), of "
        "<stint/parallel/cuda_kernels.cuh>"};
  }
  gpu.array_ops()(op, on);
}

}  // namespace stint::detail

#ifndef STINT_SEPARATE_COMPILATION
#include <stint/parallel/detail/array_queue.ipp>
#endif
