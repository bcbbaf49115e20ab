// The CUDA runtime's devices and memory.
#include <cstdio>
#include <cstring>

#include "memory.hpp"
#include "script.hpp"
#include "streams.hpp"

using namespace doubles;

namespace {

/// More than one, so that a thread that forgets to choose its device gets the wrong one.
int gpus() { return number("GPUS", 2); }

std::byte* place_of(const void* address, std::size_t bytes) {
  if (is_on_device(address)) return contents_of(address, bytes, "cudaMemcpyAsync").data();
  return static_cast<std::byte*>(const_cast<void*>(address));
}

bool is_pageable(const void* address, std::size_t bytes) {
  return !is_on_device(address) && !is_pinned(address, bytes);
}

}  // namespace

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)

cudaError_t cudaDriverGetVersion(int* version) {
  *version = number("DRIVER_VERSION", CUDART_VERSION);
  return cudaSuccess;
}

cudaError_t cudaGetDeviceCount(int* count) {
  if (const int status = number("DRIVER_ERROR", 0)) return static_cast<cudaError_t>(status);
  *count = gpus();
  return *count > 0 ? cudaSuccess : cudaErrorNoDevice;
}

cudaError_t cudaSetDevice(int ordinal) {
  static const int count = gpus();
  if (ordinal < 0 || ordinal >= count) return cudaErrorInvalidDevice;
  choose_device(ordinal);
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int /*ordinal*/) {
  *value = 0;
  return attribute == cudaDevAttrHostNumaId ? cudaSuccess : cudaErrorInvalidValue;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int /*ordinal*/) {
  *properties = {};
  std::snprintf(properties->name, sizeof properties->name, "a test double");
  return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* found, const void* address) {
  use_context(__func__);
  found->type = is_on_device(address) ? cudaMemoryTypeDevice : cudaMemoryTypeUnregistered;
  return sticky_error();
}

cudaError_t cudaGetLastError() { return sticky_error(); }

const char* cudaGetErrorString(cudaError_t status) {
  if (status == cudaErrorMemoryAllocation) return "out of memory";
  if (status == contained_error) return "invalid access of peer GPU memory over NVLink";
  return status == cudaErrorIllegalAddress ? "illegal memory access" : "some error";
}

cudaError_t cudaDeviceSynchronize() {
  synchronize_device(__func__);
  return sticky_error();
}

cudaError_t cudaMalloc(void** made, std::size_t bytes) {
  require_safe_from_captures(__func__);
  note("device-wide cudaMalloc");
  *made = bytes > 0 ? allocate_on_device(bytes) : nullptr;
  return bytes > 0 && *made == nullptr ? cudaErrorMemoryAllocation : sticky_error().load();
}

cudaError_t cudaFree(void* start) {
  if (start == nullptr) return sticky_error();
  synchronize_device(__func__);
  free_on_device(start);
  return sticky_error();
}

cudaError_t cudaHostRegister(void* start, std::size_t bytes, unsigned /*flags*/) {
  require_safe_from_captures(__func__);
  note("device-wide cudaHostRegister");
  pin(start, bytes);
  return sticky_error();
}

cudaError_t cudaHostUnregister(void* start) {
  synchronize_device(__func__);
  unpin(start);
  return sticky_error();
}

/// Pageable memory is read before the call returns, and writing to it blocks the call.
cudaError_t cudaMemcpyAsync(void* to, const void* from, std::size_t bytes, cudaMemcpyKind /*kind*/,
                            cudaStream_t stream) {
  const auto* source = place_of(from, bytes);
  place_of(to, bytes);
  const bool blocks = is_pageable(to, bytes);
  if (blocks || is_pageable(from, bytes)) {
    require(!is_capturing(stream), __func__, "a graph cannot copy pageable memory");
  }
  std::vector<std::byte> staged;
  if (is_pageable(from, bytes)) staged.assign(source, source + bytes);
  const auto done = enqueue(stream, __func__, [=, staged = std::move(staged)] {
    std::memcpy(place_of(to, bytes), staged.empty() ? place_of(from, bytes) : staged.data(), bytes);
  });
  if (blocks) done.wait();
  return sticky_error();
}

cudaError_t cudaMemsetAsync(void* to, int value, std::size_t bytes, cudaStream_t stream) {
  if (bytes == 0) return sticky_error();
  const auto target = [=] { return contents_of(to, bytes, "cudaMemsetAsync").data(); };
  target();
  enqueue(stream, __func__, [=] { std::memset(target(), value, bytes); });
  return sticky_error();
}

// NOLINTEND(readability-inconsistent-declaration-parameter-name)
