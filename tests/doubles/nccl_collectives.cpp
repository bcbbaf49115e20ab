// What NCCL's collectives, sends and receives compute.
#include <algorithm>
#include <cstring>
#include <vector>

#include <stint/core/half.hpp>

#include "nccl_launch.hpp"
#include "script.hpp"

using namespace doubles;

namespace {

template <class Action>
auto with_type(ncclDataType_t type, Action action) {
  switch (type) {
    case ncclInt8:
      return action(std::int8_t{}, int{});
    case ncclUint8:
      return action(std::uint8_t{}, int{});
    case ncclInt32:
      return action(std::int32_t{}, std::int64_t{});
    case ncclUint32:
      return action(std::uint32_t{}, std::int64_t{});
    case ncclInt64:
      return action(std::int64_t{}, std::int64_t{});
    case ncclUint64:
      return action(std::uint64_t{}, std::uint64_t{});
    case ncclFloat16:
      return action(stint::float16{}, float{});
    case ncclBfloat16:
      return action(stint::bfloat16{}, float{});
    case ncclFloat32:
      return action(float{}, float{});
    case ncclFloat64:
      return action(double{}, double{});
    default:
      violation("the doubles do not have this ncclDataType_t");
  }
}

std::size_t bytes_in(std::size_t count, ncclDataType_t type) {
  return count * with_type(type, [](auto element, auto /*wide*/) { return sizeof element; });
}

template <class T>
T combined(ncclRedOp_t op, T first, T second) {
  if (op == ncclMin) return std::min(first, second);
  return op == ncclMax ? std::max(first, second) : first + second;
}

/// `out` gets the reduction of what lies `offset` bytes into each rank's part of `all`.
auto reduction(ncclDataType_t type, ncclRedOp_t op, std::size_t part, std::size_t offset) {
  require(op != ncclProd && op < ncclNumOps, "a reduction", "the doubles lack it");
  return [=](std::span<std::byte> all, std::span<std::byte> out) {
    with_type(type, [&]<class T, class Wide>(T /*element*/, Wide /*wide*/) {
      const auto read = [&](std::size_t at) {
        return static_cast<Wide>(*reinterpret_cast<const T*>(&all[at]));
      };
      for (std::size_t at = 0; at < out.size(); at += sizeof(T)) {
        auto result = read(offset + at);
        for (auto next = offset + at + part; next < all.size(); next += part)
          result = combined(op, result, read(next));
        const auto ranks = all.size() / part;
        if (op == ncclAvg) result /= static_cast<Wide>(ranks);
        *reinterpret_cast<T*>(&out[at]) = static_cast<T>(result);
      }
    });
  };
}

auto copy_from(std::size_t offset) {
  return [=](std::span<std::byte> all, std::span<std::byte> out) {
    std::ranges::copy(all.subspan(offset, out.size()), out.begin());
  };
}

/// The buffers may overlap only in the way that NCCL calls in place.
ncclResult_t collective(kernel work, std::size_t slice_offset) {
  const auto* call = work.label.c_str();
  const auto [slice, whole] = std::minmax(work.inputs[0], work.outputs[0],
                                          [](auto& a, auto& b) { return a.size < b.size; });
  const auto* inner = static_cast<const std::byte*>(slice.start);
  const auto* outer = static_cast<const std::byte*>(whole.start);
  require(
      inner + slice.size <= outer || outer + whole.size <= inner || inner == outer + slice_offset,
      call, "the buffers overlap");
  return submit(std::move(work));
}

std::string label_of(const char* call, ncclDataType_t type, int detail) {
  return std::string{call} + "(" + std::to_string(type) + ", " + std::to_string(detail) + ")";
}

ncclResult_t point_to_point(std::vector<device_bytes> kernel::* side, device_bytes part,
                            ncclComm_t comm, cudaStream_t stream) {
  require(part.peer >= 0 && part.peer < comm->size, "ncclSend", "there is no such peer");
  kernel work{comm, stream, "ncclSend or ncclRecv"};
  (work.*side).push_back(part);
  return submit(std::move(work));
}

std::size_t ranks_of(ncclComm_t comm) { return static_cast<std::size_t>(comm->size); }
std::size_t rank_of(ncclComm_t comm) { return static_cast<std::size_t>(comm->rank); }

}  // namespace

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)

ncclResult_t ncclAllReduce(const void* in, void* out, std::size_t count, ncclDataType_t type,
                           ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  const auto bytes = bytes_in(count, type);
  return collective({comm,
                     stream,
                     label_of(__func__, type, op),
                     {{in, bytes}},
                     {{out, bytes}},
                     reduction(type, op, bytes, 0)},
                    0);
}

ncclResult_t ncclReduceScatter(const void* in, void* out, std::size_t count, ncclDataType_t type,
                               ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  const auto slice = bytes_in(count, type);
  const auto whole = slice * ranks_of(comm);
  const auto mine = slice * rank_of(comm);
  return collective({comm,
                     stream,
                     label_of(__func__, type, op),
                     {{in, whole}},
                     {{out, slice}},
                     reduction(type, op, whole, mine)},
                    mine);
}

ncclResult_t ncclReduce(const void* in, void* out, std::size_t count, ncclDataType_t type,
                        ncclRedOp_t op, int root, ncclComm_t comm, cudaStream_t stream) {
  require(root >= 0 && root < comm->size, __func__, "there is no such root");
  const auto bytes = bytes_in(count, type);
  return collective({comm,
                     stream,
                     label_of(__func__, type, op) + " to " + std::to_string(root),
                     {{in, bytes}},
                     {root == comm->rank ? device_bytes{out, bytes} : device_bytes{in, 0}},
                     reduction(type, op, bytes, 0)},
                    0);
}

ncclResult_t ncclAllGather(const void* in, void* out, std::size_t count, ncclDataType_t type,
                           ncclComm_t comm, cudaStream_t stream) {
  const auto slice = bytes_in(count, type);
  return collective({comm,
                     stream,
                     label_of(__func__, type, 0),
                     {{in, slice}},
                     {{out, slice * ranks_of(comm)}},
                     copy_from(0)},
                    slice * rank_of(comm));
}

ncclResult_t ncclBroadcast(const void* in, void* out, std::size_t count, ncclDataType_t type,
                           int root, ncclComm_t comm, cudaStream_t stream) {
  require(root >= 0 && root < comm->size, __func__, "there is no such root");
  const auto bytes = bytes_in(count, type);
  return collective({comm,
                     stream,
                     label_of(__func__, type, root),
                     {{in, bytes}},
                     {{out, bytes}},
                     copy_from(bytes * static_cast<std::size_t>(root))},
                    0);
}

ncclResult_t ncclSend(const void* in, std::size_t count, ncclDataType_t type, int peer,
                      ncclComm_t comm, cudaStream_t stream) {
  note("send " + std::to_string(bytes_in(count, type)));
  return point_to_point(&kernel::inputs, {in, bytes_in(count, type), peer}, comm, stream);
}

ncclResult_t ncclRecv(void* out, std::size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  return point_to_point(&kernel::outputs, {out, bytes_in(count, type), peer}, comm, stream);
}

// NOLINTEND(readability-inconsistent-declaration-parameter-name)
