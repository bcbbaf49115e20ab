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
#include <stint/comm/detail/host/reduce.hpp>
#include <stint/core/detail/posix.hpp>

namespace stint::detail {

inline void check_mpi(int status, const std::string& call) {
  if (status == MPI_SUCCESS) return;
  std::array<char, MPI_MAX_ERROR_STRING> text{};
  int length = 0;
  MPI_Error_string(status, text.data(), &length);
  throw regroup{call + ": " + text.data()};
}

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

  void perform(const call& request) {
    request.kind == call_kind::send_receive ? exchange(request) : collective(request);
  }

 private:
  static constexpr std::size_t staging_bytes = 4 << 20;

  void collective(const call& request) {
    using enum call_kind;
    const auto kind = request.kind;
    const auto ranks = static_cast<std::size_t>(size_);
    const auto in_parts = kind == reduce_scatter || kind == all_to_all ? ranks : 1;
    const auto out_parts = kind == all_gather || kind == all_to_all ? ranks : 1;
    const auto part = request.out.bytes() / out_parts;
    std::size_t at = 0;
    do {
      const auto bytes = std::min(slice_, part - at);
      for (std::size_t i = 0; i < in_parts && bytes > 0; ++i) {
        std::memcpy(in_ + i * bytes, request.in.data() + i * part + at, bytes);
      }
      check_mpi(start(request, static_cast<int>(bytes)), name_of(kind));
      await(request);
      const auto* result = kind == broadcast ? in_ : out_;
      for (std::size_t i = 0; i < out_parts && bytes > 0; ++i) {
        std::memcpy(request.out.data() + i * part + at, result + i * bytes, bytes);
      }
    } while ((at += slice_) < part);
  }

  int start(const call& request, int bytes) {
    const auto type = request.in.type();
    const int count = bytes / static_cast<int>(size_of(type));
    auto* pending = pending_.data();
    switch (request.kind) {
      case call_kind::all_reduce:
        return MPI_Iallreduce(in_, out_, count, type_of(type), op_of(request), comm_, pending);
      case call_kind::reduce_scatter:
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

  void exchange(const call& request) {
    for (std::size_t at = 0; at < std::max(request.in.bytes(), request.out.bytes()); at += slice_) {
      const auto left_of = [&](std::size_t total) {
        return at < total ? std::min(slice_, total - at) : 0;
      };
      const auto sent = left_of(request.in.bytes());
      const auto received = left_of(request.out.bytes());
      if (received > 0) {
        check_mpi(MPI_Irecv(out_, int(received), MPI_BYTE, request.from, 0, comm_, pending_.data()),
                  "receive");
      }
      if (sent > 0) {
        std::memcpy(in_, request.in.data() + at, sent);
        check_mpi(MPI_Isend(in_, int(sent), MPI_BYTE, request.to, 0, comm_, &pending_[1]), "send");
      }
      await(request);
      if (received > 0) std::memcpy(request.out.data() + at, out_, received);
    }
  }

  /// Polls the pending requests, since MPI makes progress only while it is called.
  void await(const call& request) {
    is_in_flight_ = true;
    for (const auto begun = clock::now();;) {
      int is_done = 0;
      check_mpi(MPI_Testall(2, pending_.data(), &is_done, MPI_STATUSES_IGNORE),
                name_of(request.kind));
      if (is_done != 0) break;
      calls_->throw_if_aborted();
      const auto waited = elapsed_since(begun);
      if (waited > limits_.timeout) throw regroup{name_of(request.kind) + " timed out"};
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
    if (op == reduction::sum) return combine_halves<Type, reduction::sum>;
    return op == reduction::min ? combine_halves<Type, reduction::min>
                                : combine_halves<Type, reduction::max>;
  }

  /// MPI has no floating-point types of 16 bits.
  MPI_Op op_of(const call& request) {
    const auto type = request.in.type();
    if (type != dtype::f16 && type != dtype::bf16) {
      return std::array{MPI_SUM, MPI_MIN, MPI_MAX}.at(static_cast<std::size_t>(request.op));
    }
    if (half_op_ != MPI_OP_NULL) MPI_Op_free(&half_op_);
    auto* function =
        type == dtype::f16 ? combiner<dtype::f16>(request.op) : combiner<dtype::bf16>(request.op);
    check_mpi(MPI_Op_create(function, /*commutes*/ 1, &half_op_), "MPI_Op_create");
    return half_op_;
  }

  MPI_Comm comm_;
  bootstrap limits_;
  int size_ = 1;
  std::size_t slice_ = 0;  ///< The most bytes that one MPI call moves for one rank.
  std::unique_ptr<std::shared_ptr<std::byte>> staging_;
  std::byte* in_ = nullptr;
  std::byte* out_ = nullptr;
  std::array<MPI_Request, 2> pending_{MPI_REQUEST_NULL, MPI_REQUEST_NULL};
  MPI_Op half_op_ = MPI_OP_NULL;
  bool is_in_flight_ = false;
  std::shared_ptr<call_queue> calls_ = std::make_shared<call_queue>();
  std::stop_callback<std::function<void()>> on_stop_;
};

}  // namespace stint::detail
