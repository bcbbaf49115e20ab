#include "kernels.hpp"

#include <stint/parallel/cuda_kernels.cuh>

stint::cuda gpu_with_kernels(const stint::cuda& gpu) { return stint::with_kernels(gpu); }
