#pragma once

#include <stint/device/cuda.hpp>

stint::cuda gpu_with_kernels(const stint::cuda& gpu);
