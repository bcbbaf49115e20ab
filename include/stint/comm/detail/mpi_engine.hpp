#pragma once

#include <mpi.h>
#include <sched.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <functional>
#include <memory>
#include <stop_token>
#include <string>
#include <thread>

#include <stint/comm/collectives.hpp>
#include <stint/comm/detail/call_queue.hpp>
#include <stint/comm/detail/host/average.hpp>
#include <stint/comm/detail/host/reduce.hpp>
#include <stint/comm/detail/mpi_transfers.hpp>
#include <stint/core/detail/posix.hpp>

namespace stint::detail {

/// The implementation behind `stint::mpi`. It owns the `MPI_Comm`, and runs each call to its end.
///
/// MPI cannot cancel a collective, and a peer may write to its buffers at any later time. So data
/// passes in slices through memory of the engine's own, which is never freed after a failure.
class mpi_engine {
 public:
  mpi_engine(MPI_Comm owned, const bootstrap& limits)
      : comm_{owned}, limits_{limits}, on_stop_{limits.stop, [this] { calls_->abort(); }} {
    limits_.exchange = nullptr;
    MPI_Comm_set_errhandler(comm_, MPI_ERRORS_RETURN);
    MPI_Comm_rank(comm_, &rank_);
    MPI_Comm_size(comm_, &size_);
    const auto ranks = static_cast<std::size_t>(size_);
    slice_ = round_up(std::max<std::size_t>(staging_bytes / ranks, 1), page_size());
    staging_ = std::make_unique<std::shared_ptr<std::byte>>(map_pages(2 * slice_ * ranks));
    in_ = staging_->get();
    out_ = in_ + slice_ * ranks;
  }

  mpi_engine(const mpi_engine&) = delete;
  mpi_engine& operator=(const mpi_engine&) = delete;

  ~mpi_engine() {
    calls_->close();
    int is_finalized = 0;
    MPI_Finalized(&is_finalized);
    if (is_in_flight_) {
      [[maybe_unused]] const auto* left_to_mpi = staging_.release();
    } else if (is_finalized == 0) {
      if (half_op_ != MPI_OP_NULL) MPI_Op_free(&half_op_);
      MPI_Comm_free(&comm_);
    }
  }

  MPI_Comm comm() const { return comm_; }
  const bootstrap& limits() const { return limits_; }
  call_queue& calls() { return *calls_; }

  void perform(const operation& request) {
    const bool is_even_all_to_all = request.kind == call_kind::all_to_all && request.is_basic();
    if (request.has_transfers() && !is_even_all_to_all) return transfer(request);
    perform_with_average(request, size_, [this](const operation& whole) {
      if (whole.counts.empty()) return collective(whole);
      for (const auto& each : calls_per_slice(whole, rank_)) collective(each);
    });
  }

 private:
  static constexpr std::size_t staging_bytes = 4 << 20;

  void collective(const call& request) {
    using enum call_kind;
    const auto kind = request.kind;
    const auto ranks = static_cast<std::size_t>(size_);
    const bool scatters = kind == reduce_scatter && request.to == call::nobody;
    const auto in_parts = scatters || kind == all_to_all ? ranks : 1;
    auto out_parts = kind == all_gather || kind == all_to_all ? ranks : 1;
    if (request.out.count() == 0) out_parts = 0;
    const auto part = request.in.bytes() / in_parts;
    std::size_t at = 0;
    do {
      const auto bytes = std::min(slice_, part - at);
      for (std::size_t i = 0; i < in_parts && bytes > 0; ++i) {
        std::memcpy(in_ + i * bytes, request.in.data() + i * part + at, bytes);
      }
      check_mpi(start(request, static_cast<int>(bytes)), name_of(kind));
      await(kind, [&] {
        int is_done = 0;
        check_mpi(MPI_Test(&pending_, &is_done, MPI_STATUS_IGNORE), name_of(kind));
        return is_done != 0 ? mpi_progress::finished : mpi_progress::none;
      });
      const auto* result = kind == broadcast ? in_ : out_;
      for (std::size_t i = 0; i < out_parts && bytes > 0; ++i) {
        std::memcpy(request.out.data() + i * part + at, result + i * bytes, bytes);
      }
    } while ((at += slice_) < part);
  }

  int start(const call& request, int bytes) {
    const auto type = request.in.type();
    const int count = bytes / static_cast<int>(size_of(type));
    auto* pending = &pending_;
    switch (request.kind) {
      case call_kind::all_reduce:
        return MPI_Iallreduce(in_, out_, count, type_of(type), op_of(request), comm_, pending);
      case call_kind::reduce_scatter:
        if (request.to != call::nobody) {
          return MPI_Ireduce(in_, out_, count, type_of(type), op_of(request), request.to, comm_,
                             pending);
        }
        return MPI_Ireduce_scatter_block(in_, out_, count, type_of(type), op_of(request), comm_,
                                         pending);
      case call_kind::all_gather:
        return MPI_Iallgather(in_, bytes, MPI_BYTE, out_, bytes, MPI_BYTE, comm_, pending);
      case call_kind::all_to_all:
        return MPI_Ialltoall(in_, bytes, MPI_BYTE, out_, bytes, MPI_BYTE, comm_, pending);
      case call_kind::broadcast:
        return MPI_Ibcast(in_, bytes, MPI_BYTE, request.from, comm_, pending);
      default:
        return MPI_Ibarrier(comm_, pending);
    }
  }

  void transfer(const operation& request) {
    for_each_local_transfer(request, rank_, copy_elements);
    mpi_transfers transfers{request, comm_, rank_, {in_, out_, slice_}};
    await(request.kind, [&] { return transfers.advance(); });
  }

  /// Polls, since MPI makes progress only while it is called.
  void await(call_kind kind, const std::function<mpi_progress()>& poll) {
    is_in_flight_ = true;
    for (auto last_moved = clock::now();;) {
      const auto progress = poll();
      if (progress == mpi_progress::finished) break;
      calls_->throw_if_aborted();
      if (progress == mpi_progress::some) {
        last_moved = clock::now();
        continue;
      }
      const auto waited = elapsed_since(last_moved);
      if (waited > limits_.timeout) throw regroup{name_of(kind) + " timed out"};
      waited < seconds{0.05} ? std::this_thread::yield()
                             : std::this_thread::sleep_for(seconds{1e-4});
    }
    is_in_flight_ = false;
  }

  static MPI_Datatype type_of(dtype type) {
    using enum dtype;
    for (const auto& [ours, theirs] : {std::pair{u8, MPI_UINT8_T},
                                       {i8, MPI_INT8_T},
                                       {u32, MPI_UINT32_T},
                                       {i32, MPI_INT32_T},
                                       {u64, MPI_UINT64_T},
                                       {i64, MPI_INT64_T},
                                       {f32, MPI_FLOAT},
                                       {f64, MPI_DOUBLE}}) {
      if (ours == type) return theirs;
    }
    return MPI_UINT16_T;
  }

  template <dtype Type, reduction Op>
  // NOLINTNEXTLINE(readability-non-const-parameter): MPI sets the signature.
  static void combine_halves(void* from, void* into, int* count, MPI_Datatype* /*type*/) {
    auto* out = static_cast<std::byte*>(into);
    reduce_kernel{Type, Op}(out, out, static_cast<std::byte*>(from), std::size_t(*count) * 2);
  }

  template <dtype Type>
  static MPI_User_function* combiner(reduction op) {
    if (op == reduction::min) return combine_halves<Type, reduction::min>;
    return op == reduction::max ? combine_halves<Type, reduction::max>
                                : combine_halves<Type, reduction::sum>;
  }

  /// MPI has no floating-point types of 16 bits.
  MPI_Op op_of(const call& request) {
    const auto type = request.in.type();
    if (type != dtype::f16 && type != dtype::bf16) {
      return std::array{MPI_SUM, MPI_MIN, MPI_MAX, MPI_SUM}.at(
          static_cast<std::size_t>(request.op));
    }
    if (half_op_ != MPI_OP_NULL) MPI_Op_free(&half_op_);
    auto* function =
        type == dtype::f16 ? combiner<dtype::f16>(request.op) : combiner<dtype::bf16>(request.op);
    check_mpi(MPI_Op_create(function, /*commutes*/ 1, &half_op_), "MPI_Op_create");
    return half_op_;
  }

  MPI_Comm comm_;
  bootstrap limits_;
  int rank_ = 0;
  int size_ = 1;
  std::size_t slice_ = 0;  ///< The most bytes that one MPI call moves for one rank.
  std::unique_ptr<std::shared_ptr<std::byte>> staging_;
  std::byte* in_ = nullptr;
  std::byte* out_ = nullptr;
  MPI_Request pending_ = MPI_REQUEST_NULL;
  MPI_Op half_op_ = MPI_OP_NULL;
  bool is_in_flight_ = false;
  std::shared_ptr<call_queue> calls_ = std::make_shared<call_queue>();
  std::stop_callback<std::function<void()>> on_stop_;
};

}  // namespace stint::detail
