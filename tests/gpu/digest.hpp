#pragma once

#include <cstdint>

#include <stint/core/state.hpp>
#include <stint/device/cuda.hpp>

stint::cuda gpu_with_digests(const stint::cuda& gpu);

std::uint64_t digest_on_gpu(const stint::state& whole, const stint::cuda& gpu,
                            stint::cuda::stream& stream);
