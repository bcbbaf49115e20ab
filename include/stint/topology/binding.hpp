#pragma once

#include <optional>
#include <vector>

#include <stint/core/config.hpp>
#include <stint/core/environment.hpp>
#include <stint/topology/cluster.hpp>

namespace stint::topology {

/// The part of its host that one process works with.
struct binding {
  std::optional<topology::gpu> gpu{};
  int gpu_ordinal = 0;  ///< The GPU's place among the visible ones, for `cudaSetDevice`.
  std::vector<nic> nics{};
  std::vector<int> cpus{};  ///< Empty if the process keeps all that it has.
  std::optional<int> memory_node{};

  bool operator==(const binding&) const = default;
};

/// Picks the GPU, NICs, CPUs and memory of one process. It is a pure function, and the choices of a
/// host's processes fit together. `local_size` is 0 if it is unknown. Of the variables it reads
/// `CUDA_VISIBLE_DEVICES`, which a job without GPUs sets to nothing, and `SLURM_GPUS_PER_TASK`.
STINT_INLINE binding choose_binding(const host& machine, int local_rank, int local_size,
                                    const environment& variables = environment::of_process());

/// Moves every thread of this process to those of the binding's CPUs that it may use already, and
/// lets the calling thread prefer the memory node. Later threads inherit both. What the kernel
/// refuses stays as it was.
STINT_INLINE void apply(const binding& chosen);

/// The NCCL variables that the host calls for, less those that are set in `users` or in the
/// `nccl.conf` files that NCCL would read. Export them before the first call to NCCL.
STINT_INLINE environment nccl_settings(const host& machine, const binding& chosen,
                                       const environment& users = environment::of_process());

}  // namespace stint::topology

#ifndef STINT_SEPARATE_COMPILATION
#include <stint/topology/binding.ipp>
#endif
