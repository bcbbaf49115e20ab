#pragma once

#include <nccl.h>

#include <algorithm>
#include <functional>
#include <span>
#include <string>

#include <stint/comm/collectives.hpp>
#include <stint/comm/detail/decomposition.hpp>
#include <stint/comm/detail/nccl/family.hpp>

// Translates the calls of `stint::nccl` into NCCL's functions, launches those on their streams, and
// records where each call ends.
namespace stint::detail {

inline ncclDataType_t to_nccl(dtype type) {
  if (type == dtype::i8) return ncclInt8;
  if (type == dtype::i32) return ncclInt32;
  if (type == dtype::u32) return ncclUint32;
  if (type == dtype::i64) return ncclInt64;
  if (type == dtype::u64) return ncclUint64;
  if (type == dtype::f16) return ncclFloat16;
  if (type == dtype::bf16) return ncclBfloat16;
  if (type == dtype::f32) return ncclFloat32;
  if (type == dtype::f64) return ncclFloat64;
  return ncclUint8;
}

inline ncclRedOp_t to_nccl(reduction op) {
  if (op == reduction::sum) return ncclSum;
  if (op == reduction::average) return ncclAvg;
  return op == reduction::min ? ncclMin : ncclMax;
}

/// `ncclGroupEnd` reports the first error of the calls in its group.
inline ncclResult_t call_point_to_point(std::span<const outgoing> sends,
                                        std::span<const incoming> receives, ncclComm_t comm,
                                        cudaStream_t stream) {
  if (const auto status = ncclGroupStart(); status != ncclSuccess) return status;
  for (const auto& [in, to] : sends) ncclSend(in.data(), in.bytes(), ncclUint8, to, comm, stream);
  for (const auto& [out, from] : receives) {
    ncclRecv(out.data(), out.bytes(), ncclUint8, from, comm, stream);
  }
  return ncclGroupEnd();
}

/// Calls that only move data move it as bytes, which suits every dtype. A barrier reduces one byte.
inline ncclResult_t call_collective(const call& request, std::byte* scratch, ncclComm_t comm,
                                    cudaStream_t stream) {
  const auto& [kind, in, out, op, to, from] = request;
  const auto type = to_nccl(in.type());
  switch (kind) {
    case call_kind::all_reduce:
      return ncclAllReduce(in.data(), out.data(), out.count(), type, to_nccl(op), comm, stream);
    case call_kind::reduce_scatter:
      if (to != call::nobody) {
        return ncclReduce(in.data(), out.data(), in.count(), type, to_nccl(op), to, comm, stream);
      }
      return ncclReduceScatter(in.data(), out.data(), out.count(), type, to_nccl(op), comm, stream);
    case call_kind::all_gather:
      return ncclAllGather(in.data(), out.data(), in.bytes(), ncclUint8, comm, stream);
    case call_kind::broadcast:
      return ncclBroadcast(in.data(), out.data(), out.bytes(), ncclUint8, from, comm, stream);
    default:
      return ncclAllReduce(scratch, scratch, 1, ncclUint8, ncclMax, comm, stream);
  }
}

/// NCCL has no collectives with unequal slices, so those are a group with a call for each slice.
inline ncclResult_t call_nccl(const operation& request, int rank, std::byte* scratch,
                              ncclComm_t comm, cudaStream_t stream) {
  if (request.has_transfers()) {
    return call_point_to_point(request.sends, request.receives, comm, stream);
  }
  if (request.counts.empty()) return call_collective(request, scratch, comm, stream);
  const auto calls = calls_per_slice(request, rank);
  if (const auto status = ncclGroupStart(); status != ncclSuccess) return status;
  for (const auto& each : calls) call_collective(each, scratch, comm, stream);
  return ncclGroupEnd();
}

/// An NCCL call that queues work on a stream.
struct stream_call {
  nccl_handle* member;
  std::string name;
  cuda::stream* stream;
  std::function<ncclResult_t()> action;
  /// NCCL is certain to hand it to a thread of its own, unless the caller has a group open.
  bool is_asynchronous = false;
  /// If set, `action` launches on this instead of on `stream`.
  priority_stream* via = nullptr;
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
  for (const auto& each : requests) {
    if (each.via != nullptr) family.attempt([&] { each.via->fork_from(*each.stream); });
  }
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
      if (each.via != nullptr) each.via->join_into(*each.stream);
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
