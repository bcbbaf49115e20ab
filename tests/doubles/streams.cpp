// The CUDA runtime's streams, events and graphs.
#include "streams.hpp"

#include <list>
#include <mutex>

#include "script.hpp"

namespace doubles {
namespace {

/// Handles are never freed, so that the use of a destroyed one shows.
struct driver_state {
  std::recursive_mutex mutex;
  std::list<CUstream_st> streams{1};  ///< The first is the default stream.
  std::mutex freeing;  ///< With DOUBLES_DRIVER_LOCK, a free holds up every query, as a driver can.
  std::list<CUevent_st> events;
  std::list<std::shared_ptr<capture>> captures;
};

driver_state& driver() {
  static auto& only = *new driver_state;
  return only;
}

thread_local cudaStreamCaptureMode thread_mode = cudaStreamCaptureModeGlobal;

CUevent_st& event_at(cudaEvent_t handle, const char* call) {
  require(handle != nullptr && !handle->destroyed, call, "the event has been destroyed");
  return *handle;
}

cudaError_t await(const ticket& point) {
  if (point.valid()) point.wait();
  return sticky_error();
}

ticket tail_of(cudaStream_t handle, const char* call) {
  require_safe_from_captures(call);
  const std::scoped_lock lock{driver().mutex};
  require(!stream_at(handle, call).capture, call, "the stream is being captured");
  return stream_at(handle, call).tail;
}

ticket record_of(cudaEvent_t handle, const char* call) {
  require_safe_from_captures(call);
  const std::scoped_lock lock{driver().mutex};
  require(!event_at(handle, call).capture, call, "the event was last recorded in a capture");
  return handle->recorded;
}

cudaError_t query(const ticket& point) {
  const std::scoped_lock lock{driver().freeing};
  return is_ready(point) || sticky_error() != cudaSuccess ? sticky_error().load()
                                                          : cudaErrorNotReady;
}

}  // namespace

CUstream_st& stream_at(cudaStream_t handle, const char* call) {
  const std::scoped_lock lock{driver().mutex};
  if (handle == nullptr) return driver().streams.front();
  require(handle != cudaStreamPerThread && handle != cudaStreamLegacy, call,
          "the doubles lack that stream");
  require(!handle->destroyed, call, "the stream has been destroyed");
  return *handle;
}

ticket enqueue(cudaStream_t stream, const char* call, stream_task task) {
  const std::scoped_lock lock{driver().mutex};
  auto& on = stream_at(stream, call);
  // Nothing runs on a GPU that is lost, so there the order of launches does not matter.
  require(!on.reserved_by_nccl || sticky_error() != cudaSuccess, call,
          "an NCCL call on this stream is still in progress");
  if (on.capture) {
    on.capture->nodes.push_back(std::move(task));
    ++on.capture->streams[&on][&on];
    return {};
  }
  if (!on.thread) on.thread = std::make_unique<stint::detail::serial_executor>("gpu-stream");
  const auto done = std::make_shared<std::promise<void>>();
  // An idle stream starts late, so that whoever forgets to wait for it loses the race.
  on.thread->post([done, idle = is_ready(on.tail), task = std::move(task)]() mutable {
    if (idle) std::this_thread::sleep_for(std::chrono::microseconds{50});
    if (sticky_error() == cudaSuccess) task();
    task = nullptr;
    done->set_value();
  });
  return on.tail = done->get_future();
}

bool is_capturing(cudaStream_t stream) {
  const std::scoped_lock lock{driver().mutex};
  return stream_at(stream, "cudaStreamIsCapturing").capture != nullptr;
}

bool is_ready(const ticket& point) {
  return !point.valid() || point.wait_for(std::chrono::seconds{0}) == std::future_status::ready;
}

void require_safe_from_captures(const char* call) {
  use_context(call);
  if (thread_mode == cudaStreamCaptureModeRelaxed) return;
  const std::scoped_lock lock{driver().mutex};
  for (const auto& each : driver().captures) {
    const bool forbids = each->thread == std::this_thread::get_id()
                             ? each->mode != cudaStreamCaptureModeRelaxed
                             : each->mode == cudaStreamCaptureModeGlobal &&
                                   thread_mode == cudaStreamCaptureModeGlobal;
    require(!forbids, call, "it is unsafe while a graph is being captured");
  }
}

void synchronize_device(const char* call) {
  require_safe_from_captures(call);
  note(std::string{"device-wide "} + call);
  std::unique_lock lock{driver().mutex};
  std::vector<ticket> tails;
  for (const auto& each : driver().streams) tails.push_back(each.tail);
  lock.unlock();
  std::unique_lock holds_up_queries{driver().freeing, std::defer_lock};
  if (number("DRIVER_LOCK", 0) != 0) holds_up_queries.lock();
  for (const auto& each : tails) await(each);
}

}  // namespace doubles

using namespace doubles;

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)

cudaError_t cudaDeviceGetStreamPriorityRange(int* lowest, int* highest) {
  use_context(__func__);
  *lowest = 0;
  *highest = -5;
  return sticky_error();
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* made, unsigned flags) {
  return cudaStreamCreateWithPriority(made, flags, 0);
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* made, unsigned /*flags*/, int priority) {
  use_context(__func__);
  const std::scoped_lock lock{driver().mutex};
  *made = &driver().streams.emplace_back();
  (*made)->device = current_device();
  (*made)->priority = priority;
  return sticky_error();
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  use_context(__func__);
  const std::scoped_lock lock{driver().mutex};
  auto& doomed = stream_at(stream, __func__);
  doomed.destroyed = true;
  if (is_ready(doomed.tail)) doomed.thread.reset();
  return sticky_error();
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  static const std::chrono::microseconds latency{number("LAUNCH_US", 0)};
  const auto status = await(tail_of(stream, __func__));
  std::this_thread::sleep_for(latency);
  return status;
}

cudaError_t cudaStreamQuery(cudaStream_t stream) { return query(tail_of(stream, __func__)); }

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned /*flags*/) {
  const std::scoped_lock lock{driver().mutex};
  auto& on = stream_at(stream, __func__);
  const auto& point = event_at(event, __func__);
  if (!point.capture) {
    require(!on.capture || !point.recorded.valid(), __func__, "a graph cannot wait for other work");
    enqueue(stream, __func__, [recorded = point.recorded] { await(recorded); });
    return sticky_error();
  }
  require(point.capture->origin->capture == point.capture, __func__, "the capture has ended");
  on.capture = point.capture;
  auto& seen = on.capture->streams[&on];
  for (const auto& [other, nodes] : point.point) seen[other] = std::max(seen[other], nodes);
  return sticky_error();
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* made, unsigned flags) {
  use_context(__func__);
  const std::scoped_lock lock{driver().mutex};
  *made = &driver().events.emplace_back(CUevent_st{current_device()});
  if ((flags & cudaEventDisableTiming) == 0) {
    (*made)->time = std::make_shared<stint::detail::instant>();
  }
  return sticky_error();
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  use_context(__func__);
  const std::scoped_lock lock{driver().mutex};
  event_at(event, __func__) = {.destroyed = true};
  return sticky_error();
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  const std::scoped_lock lock{driver().mutex};
  auto& on = stream_at(stream, __func__);
  auto& point = event_at(event, __func__);
  require(stream == nullptr || on.device == point.device, __func__, "they are of different GPUs");
  point.recorded = enqueue(stream, __func__, [time = point.time] {
    if (time) *time = stint::detail::clock::now();
  });
  point.capture = on.capture;
  if (on.capture) point.point = on.capture->streams[&on];
  return sticky_error();
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) { return await(record_of(event, __func__)); }

cudaError_t cudaEventQuery(cudaEvent_t event) { return query(record_of(event, __func__)); }

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t begin, cudaEvent_t end) {
  const std::scoped_lock lock{driver().mutex};
  if (sticky_error() != cudaSuccess) return sticky_error();
  for (auto* each : {begin, end}) {
    const auto& point = event_at(each, __func__);
    require(point.time && point.recorded.valid() && is_ready(point.recorded), __func__,
            "an event has no timing, or has not been reached");
  }
  *milliseconds = std::chrono::duration<float, std::milli>{*end->time - *begin->time}.count();
  return cudaSuccess;
}

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  use_context(__func__);
  std::swap(*mode, thread_mode);
  return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  *status = is_capturing(stream) ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
  return sticky_error();
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode mode) {
  const std::scoped_lock lock{driver().mutex};
  require(stream != nullptr && !is_capturing(stream), __func__, "this stream cannot be captured");
  stream->capture =
      driver().captures.emplace_back(std::make_shared<capture>(capture{stream, mode}));
  stream->capture->streams[stream];
  return sticky_error();
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* made) {
  const std::scoped_lock lock{driver().mutex};
  const auto ended = stream_at(stream, __func__).capture;
  require(ended && ended->origin == stream, __func__, "no capture began on this stream");
  for (auto& [each, seen] : ended->streams) {
    require(ended->streams[stream][each] == seen[each], __func__, "a stream was not joined");
    each->capture.reset();
  }
  driver().captures.remove(ended);
  *made = new CUgraph_st{std::exchange(ended->nodes, {})};
  return sticky_error();
}

cudaError_t cudaGraphInstantiate(cudaGraphExec_t* made, cudaGraph_t graph,
                                 unsigned long long /*flags*/) {
  *made = new CUgraphExec_st{*graph};
  return sticky_error();
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t graph, cudaStream_t stream) {
  for (const auto& node : graph->nodes) enqueue(stream, __func__, node);
  return sticky_error();
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  delete graph;
  return sticky_error();
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t graph) {
  delete graph;
  return sticky_error();
}

cudaError_t cudaLaunchHostFunc(cudaStream_t stream, cudaHostFn_t function, void* argument) {
  enqueue(stream, __func__, [=] { function(argument); });
  return sticky_error();
}

// NOLINTEND(readability-inconsistent-declaration-parameter-name)
