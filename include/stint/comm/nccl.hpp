#pragma once

#include <nccl.h>

#include <algorithm>
#include <map>
#include <memory>
#include <span>
#include <string>

#include <stint/comm/communicator.hpp>
#include <stint/comm/detail/call.hpp>
#include <stint/comm/detail/nccl_handle.hpp>
#include <stint/core/detail/random.hpp>
#include <stint/device/cuda.hpp>

namespace stint {

/// Collectives on GPU memory. Part of the `nccl` component.
class nccl : public detail::collectives<nccl, cuda::stream> {
 public:
  using device_type = cuda;

  nccl(const bootstrap& setup, const cuda& gpu)
      : nccl{setup.rank, setup.size, gpu, setup.timeout, setup.stop} {
    const auto id = shared_id(setup);
    auto config = non_blocking();
    handle_->call("ncclCommInitRankConfig", [&](ncclComm_t& comm) {
      return ncclCommInitRankConfig(&comm, size(), id, rank(), &config);
    });
    handle_->throw_if_failed();
  }

  const cuda& device() const { return gpu_; }

  /// Ranks that pass the same `color` form a communicator, ordered by `key` and then by rank.
  nccl split(int color, int key) {
    // NCCL fills this in from a thread of its own, so it has to outlive a failed split.
    auto& created = *split_result_ = nullptr;
    auto config = non_blocking();
    handle_->call("ncclCommSplit", [&](ncclComm_t& comm) {
      return ncclCommSplit(comm, color, key, &created, &config);
    });
    handle_->poll("ncclCommSplit", [&](ncclResult_t /*status*/) { return created != nullptr; });
    handle_->throw_if_failed();

    nccl group{0, 1, gpu_, timeout_, stop_};
    group.handle_->adopt(created);
    group.handle_->call("ncclCommUserRank",
                        [&](ncclComm_t& comm) { return ncclCommUserRank(comm, &group.rank_); });
    group.handle_->call("ncclCommCount",
                        [&](ncclComm_t& comm) { return ncclCommCount(comm, &group.size_); });
    group.handle_->throw_if_failed();
    return group;
  }

  void wait() {
    handle_->poll("a collective", [&](ncclResult_t /*status*/) {
      return std::ranges::all_of(last_calls_,
                                 [](const auto& each) { return each.second.passed(); });
    });
    handle_->throw_if_failed();
  }

  void abort() noexcept { handle_->abort(); }

 private:
  friend collectives;

  nccl(int rank, int size, const cuda& gpu, seconds timeout, const std::stop_token& stop)
      : collectives{rank, size},
        gpu_{gpu},
        timeout_{timeout},
        stop_{stop},
        barrier_token_{gpu.allocate(1)},
        handle_{std::make_unique<detail::nccl_handle>(gpu, timeout, stop)} {}

  static ncclConfig_t non_blocking() {
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    return config;
  }

  /// A new id for each communicator, so nobody can read one that is out of date.
  ncclUniqueId shared_id(const bootstrap& setup) {
    ncclUniqueId id{};
    const auto bytes = std::as_writable_bytes(std::span{&id, 1});
    if (rank() == 0) {
      handle_->call("ncclGetUniqueId", [&](ncclComm_t& /*none*/) { return ncclGetUniqueId(&id); });
      handle_->throw_if_failed();
    }
    if (size() == 1) return id;
    const auto hex = setup.exchange(rank() == 0 ? detail::to_hex(bytes) : "").at(0);
    for (std::size_t i = 0; i < bytes.size(); ++i) {
      bytes[i] = static_cast<std::byte>(std::stoi(hex.substr(2 * i, 2), nullptr, 16));
    }
    return id;
  }

  static ncclDataType_t native(dtype type) {
    switch (type) {
      case dtype::i8:
        return ncclInt8;
      case dtype::i32:
        return ncclInt32;
      case dtype::u32:
        return ncclUint32;
      case dtype::i64:
        return ncclInt64;
      case dtype::u64:
        return ncclUint64;
      case dtype::f16:
        return ncclFloat16;
      case dtype::bf16:
        return ncclBfloat16;
      case dtype::f32:
        return ncclFloat32;
      case dtype::f64:
        return ncclFloat64;
      default:
        return ncclUint8;
    }
  }

  static ncclRedOp_t native(reduction op) {
    if (op == reduction::sum) return ncclSum;
    return op == reduction::min ? ncclMin : ncclMax;
  }

  void enqueue(const detail::call& request, cuda::stream& stream) {
    handle_->call(detail::name_of(request.kind),
                  [&](ncclComm_t& comm) { return launch(request, comm, stream.native_handle()); });
    last_calls_.try_emplace(stream.native_handle(), gpu_).first->second.record(stream);
  }

  /// What is only moved is moved as bytes, which suits every dtype.
  ncclResult_t launch(const detail::call& request, ncclComm_t comm, cudaStream_t stream) const {
    using detail::call_kind;
    const auto& [kind, in, out, op, to, from] = request;
    switch (kind) {
      case call_kind::all_reduce:
        return ncclAllReduce(in.data(), out.data(), out.count(), native(in.type()), native(op),
                             comm, stream);
      case call_kind::reduce_scatter:
        return ncclReduceScatter(in.data(), out.data(), out.count(), native(in.type()), native(op),
                                 comm, stream);
      case call_kind::all_gather:
        return ncclAllGather(in.data(), out.data(), in.bytes(), ncclUint8, comm, stream);
      case call_kind::broadcast:
        return ncclBroadcast(in.data(), out.data(), out.bytes(), ncclUint8, from, comm, stream);
      case call_kind::barrier:
        return ncclAllReduce(barrier_token_.get(), barrier_token_.get(), 1, ncclUint8, ncclMax,
                             comm, stream);
      default:
        return launch_point_to_point(request, comm, stream);
    }
  }

  /// `ncclGroupEnd` reports the first error of the calls in its group.
  ncclResult_t launch_point_to_point(const detail::call& request, ncclComm_t comm,
                                     cudaStream_t stream) const {
    const auto exchange = [&](const_view in, int to, view out, int from) {
      if (to >= 0) ncclSend(in.data(), in.bytes(), ncclUint8, to, comm, stream);
      if (from >= 0) ncclRecv(out.data(), out.bytes(), ncclUint8, from, comm, stream);
    };
    if (const auto status = ncclGroupStart(); status != ncclSuccess) return status;
    if (request.kind == detail::call_kind::all_to_all) {
      const auto count = request.in.count() / ranks();
      for (int peer = 0; peer < size(); ++peer) {
        const auto first = count * static_cast<std::size_t>(peer);
        exchange(request.in.slice(first, count), peer, request.out.slice(first, count), peer);
      }
    } else {
      exchange(request.in, request.to, request.out, request.from);
    }
    return ncclGroupEnd();
  }

  cuda gpu_;
  seconds timeout_;
  std::stop_token stop_;
  std::shared_ptr<std::byte> barrier_token_;
  std::unique_ptr<ncclComm_t> split_result_ = std::make_unique<ncclComm_t>();
  std::map<cudaStream_t, cuda::event> last_calls_;
  std::unique_ptr<detail::nccl_handle> handle_;
};

static_assert(communicator<nccl>);

}  // namespace stint
