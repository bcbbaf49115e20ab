#pragma once

// Chooses the backend that this build of the module is for.
#include <cstdint>
#include <map>

#include <stint/stint.hpp>
#ifdef ON_NCCL
#include <stint/comm/nccl.hpp>
#endif

namespace binding {

#ifdef ON_NCCL
using backend = stint::nccl;
#else
using backend = stint::host;
#endif
using device = backend::device_type;
using stream = device::stream;
using generation = stint::generation<backend>;

/// The streams that a job commits on, by PyTorch's handle. The CPU has one, which is the job's own.
class streams {
 public:
  explicit streams(const device& where) : device_{where} {}

#ifdef ON_NCCL
  stream& of(std::uintptr_t handle) {
    return known_.try_emplace(handle, device_, std::bit_cast<cudaStream_t>(handle)).first->second;
  }
#else
  stream& of(std::uintptr_t /*handle*/) { return known_.try_emplace(0, device_).first->second; }
#endif

 private:
  device device_;
  std::map<std::uintptr_t, stream> known_;
};

}  // namespace binding
