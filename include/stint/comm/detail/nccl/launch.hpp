#pragma once

#include <algorithm>
#include <functional>
#include <span>
#include <string>

#include <stint/comm/detail/nccl/family.hpp>

// Launches the calls of `stint::nccl` on their streams, and records where each call ends.
namespace stint::detail {

/// An NCCL call that queues work on a stream.
struct stream_call {
  nccl_handle* member;
  std::string name;
  cuda::stream* stream;
  std::function<ncclResult_t()> action;
  /// NCCL is certain to hand it to a thread of its own, unless the caller has a group open.
  bool is_asynchronous = false;
  bool is_captured = false;
};

/// Finds out whether the call goes into a graph, and refuses a stream that cannot work.
inline void check_stream(nccl_family& family, stream_call& request) {
  if (request.stream->native_handle() == cudaStreamPerThread) {
    throw config_error{
        "NCCL launches from a thread of its own, so cudaStreamPerThread cannot work"};
  }
  family.attempt([&] { request.is_captured = request.stream->is_capturing(); });
  if (!request.is_captured || family.graphs().any() || family.has_failed()) return;
  throw config_error{
      "a collective is being captured, but no on_release hook would destroy the graph; NCCL "
      "cannot abort a communicator while a graph refers to it"};
}

/// The status is that of the first call that fails, or else of the group's end.
inline ncclResult_t call_as_group(std::span<const stream_call> requests) {
  auto status = ncclGroupStart();
  for (const auto& each : requests) {
    if (is_underway(status)) status = each.action();
  }
  const auto launched = ncclGroupEnd();
  return is_underway(status) ? launched : status;
}

/// Launches the calls as one NCCL group. They are on their streams when it returns, unless the
/// family has failed.
inline void launch(nccl_family& family, std::span<stream_call> requests) {
  for (auto& each : requests) check_stream(family, each);
  family.await_discarded();
  const auto& first = requests.front();
  const bool is_asynchronous = std::ranges::any_of(requests, &stream_call::is_asynchronous);
  auto status = ncclInProgress;
  bool has_begun = false;
  family.begin_call(*first.member, first.name, [&] {
    has_begun = true;
    for (const auto& each : requests) {
      each.member->in_call = each.member->launching = true;
      each.member->follows_in_group = each.member != first.member;
      each.member->captured = each.member->captured || each.is_captured;
    }
    // A lone call of the user's may be a library's, which goes on to launch kernels of its own.
    return status =
               is_asynchronous || requests.size() > 1 ? call_as_group(requests) : first.action();
  });
  if (!has_begun) return;

  for (const auto& each : requests) family.end_call(*each.member, each.name);
  bool is_noted = false;
  family.attempt([&] {
    for (const auto& each : requests) {
      if (!each.is_captured) each.member->calls.note(each.name, family.gpu(), *each.stream);
    }
    for (const auto& each : requests) each.member->launching = false;
    is_noted = true;
  });
  if (!is_noted) return family.await_cancelled_launch();
  if (is_asynchronous && status == ncclSuccess) {
    throw config_error{first.name +
                       " was called between ncclGroupStart and ncclGroupEnd, where stint cannot "
                       "tell when it ends; use the communicator's `batch` instead"};
  }
}

}  // namespace stint::detail
