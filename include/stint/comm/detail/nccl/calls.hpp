#pragma once

#include <nccl.h>

#include <stint/comm/collectives.hpp>

// Translates a `stint::call` into the NCCL function that performs it.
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
  return op == reduction::min ? ncclMin : ncclMax;
}

/// `ncclGroupEnd` reports the first error of the calls in its group.
inline ncclResult_t call_point_to_point(const call& request, int ranks, ncclComm_t comm,
                                        cudaStream_t stream) {
  const auto exchange = [&](const_view in, int to, view out, int from) {
    if (to != call::nobody) ncclSend(in.data(), in.bytes(), ncclUint8, to, comm, stream);
    if (from != call::nobody) ncclRecv(out.data(), out.bytes(), ncclUint8, from, comm, stream);
  };
  if (const auto status = ncclGroupStart(); status != ncclSuccess) return status;
  if (request.kind == call_kind::all_to_all) {
    const auto count = request.in.count() / static_cast<std::size_t>(ranks);
    for (int peer = 0; peer < ranks; ++peer) {
      const auto first = count * static_cast<std::size_t>(peer);
      exchange(request.in.slice(first, count), peer, request.out.slice(first, count), peer);
    }
  } else {
    exchange(request.in, request.to, request.out, request.from);
  }
  return ncclGroupEnd();
}

/// Calls that only move data move it as bytes, which suits every dtype. A barrier reduces one byte.
inline ncclResult_t call_nccl(const call& request, int ranks, std::byte* scratch, ncclComm_t comm,
                              cudaStream_t stream) {
  const auto& [kind, in, out, op, to, from] = request;
  switch (kind) {
    case call_kind::all_reduce:
      return ncclAllReduce(in.data(), out.data(), out.count(), to_nccl(in.type()), to_nccl(op),
                           comm, stream);
    case call_kind::reduce_scatter:
      return ncclReduceScatter(in.data(), out.data(), out.count(), to_nccl(in.type()), to_nccl(op),
                               comm, stream);
    case call_kind::all_gather:
      return ncclAllGather(in.data(), out.data(), in.bytes(), ncclUint8, comm, stream);
    case call_kind::broadcast:
      return ncclBroadcast(in.data(), out.data(), out.bytes(), ncclUint8, from, comm, stream);
    case call_kind::barrier:
      return ncclAllReduce(scratch, scratch, 1, ncclUint8, ncclMax, comm, stream);
    default:
      return call_point_to_point(request, ranks, comm, stream);
  }
}

}  // namespace stint::detail
