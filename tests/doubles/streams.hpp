#pragma once

#include <cuda_runtime_api.h>

#include <atomic>
#include <functional>
#include <future>
#include <map>
#include <memory>
#include <thread>
#include <vector>

#include <stint/core/detail/serial_executor.hpp>

#include "device.hpp"

namespace doubles {

using stream_task = std::function<void()>;
/// Ready once a stream has got past some point. An empty one counts as ready.
using ticket = std::shared_future<void>;
/// How many of each stream's nodes in a capture come before some point.
using capture_point = std::map<cudaStream_t, int>;

struct capture {
  cudaStream_t origin;
  cudaStreamCaptureMode mode;
  std::thread::id thread = std::this_thread::get_id();
  std::vector<stream_task> nodes{};
  std::map<cudaStream_t, capture_point> streams{};
};

}  // namespace doubles

struct CUstream_st {
  int device = 0;
  int priority = 0;
  bool destroyed = false;
  std::atomic<bool> reserved_by_nccl = false;
  std::shared_ptr<doubles::capture> capture{};
  doubles::ticket tail{};
  std::unique_ptr<stint::detail::serial_executor> thread{};
};

struct CUevent_st {
  int device = 0;
  bool destroyed = false;
  std::shared_ptr<stint::detail::instant> time{};  ///< Null if timing is disabled.
  doubles::ticket recorded{};
  std::shared_ptr<doubles::capture> capture{};
  doubles::capture_point point{};
};

struct CUgraph_st {
  std::vector<doubles::stream_task> nodes;
};

struct CUgraphExec_st : CUgraph_st {};

namespace doubles {

/// The stream behind a handle, which may be the default one's.
CUstream_st& stream_at(cudaStream_t handle, const char* call);

/// Runs `task` later on the stream's thread, or adds it to the graph that is being captured.
ticket enqueue(cudaStream_t stream, const char* call, stream_task task);

bool is_capturing(cudaStream_t stream);
bool is_ready(const ticket& point);

/// Fails if the call could ruin a capture that is under way.
void require_safe_from_captures(const char* call);

/// Waits for every stream, and logs that.
void synchronize_device(const char* call);

}  // namespace doubles
