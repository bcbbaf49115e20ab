#pragma once

#include <cuda_runtime_api.h>

#include <atomic>

// The GPUs as a process sees them: each thread's choice, their contexts, and their loss.
namespace doubles {

/// `cudaErrorContained`, for which CUDA 12.2 has no name.
inline const auto contained_error = static_cast<cudaError_t>(226);

/// The calling thread's.
int current_device();

/// Makes the device current, and gives it a context if it has none.
void choose_device(int ordinal);

/// For a call that needs a context. In a thread that has chosen no device that is GPU 0's, which
/// must not be made by accident in a process that works on another GPU.
void use_context(const char* call);

/// Once it is set, streams skip their work and every call returns it.
std::atomic<cudaError_t>& sticky_error();

/// False while the file `DOUBLES_FABRIC` exists. Otherwise this process now shares memory over the
/// fabric, and gets a sticky error when that file appears.
bool join_fabric();

}  // namespace doubles
