#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <string>
#include <utility>

#include <stint/comm/communicator.hpp>
#include <stint/comm/detail/call_hooks.hpp>
#include <stint/core/error.hpp>

// What every communicator backend shares: the public calls, and the checks of their arguments.
namespace stint {

enum class call_kind : std::uint8_t {
  all_reduce,
  reduce_scatter,
  all_gather,
  broadcast,
  all_to_all,
  send_receive,
  barrier
};

/// One call on a communicator, with arguments that have been checked. `in` and `out` are the same
/// for an all-reduce or a broadcast. A lone send or receive has `nobody` on its other side.
struct call {
  static constexpr int nobody = -1;

  call_kind kind = call_kind::barrier;
  const_view in{};
  view out{};
  reduction op = reduction::sum;
  int to = nobody;
  int from = nobody;  ///< Also the root of a broadcast.
};

/// Calls `action` with a zero of the C++ type behind a dtype that can be reduced.
template <class Action>
auto with_element_type(dtype type, Action action) {
  if (type == dtype::u8) return action(std::uint8_t{});
  if (type == dtype::u32) return action(std::uint32_t{});
  if (type == dtype::u64) return action(std::uint64_t{});
  if (type == dtype::i8) return action(std::int8_t{});
  if (type == dtype::i32) return action(std::int32_t{});
  if (type == dtype::i64) return action(std::int64_t{});
  if (type == dtype::f16) return action(float16{});
  if (type == dtype::bf16) return action(bfloat16{});
  if (type == dtype::f32) return action(float{});
  if (type == dtype::f64) return action(double{});
  throw config_error{std::string{name_of(type)} + " elements cannot be reduced"};
}

namespace detail {

inline std::string name_of(call_kind kind) {
  constexpr std::array names{"all_reduce", "reduce_scatter", "all_gather", "broadcast",
                             "all_to_all", "send/receive",   "barrier"};
  return names.at(static_cast<std::size_t>(kind));
}

inline std::string name_of(reduction op) {
  return std::array{"sum", "min", "max"}.at(static_cast<std::size_t>(op));
}

}  // namespace detail

/// The base of a communicator. It checks the arguments of each call and hands it to the `Backend`'s
/// `enqueue(call, stream)`. Through it and the backend's `is_busy()`, a job tells a rank that hangs
/// from those that wait for it, finds mismatched calls, and times communication.
template <class Backend, class Stream>
class collectives {
 public:
  int rank() const { return rank_; }
  int size() const { return size_; }

  void all_reduce(view data, Stream& stream, reduction op = reduction::sum) {
    require_reducible(data);
    submit({call_kind::all_reduce, data, data, op}, stream);
  }

  /// `out` gets this rank's slice of the result. It may be that slice of `in`.
  void reduce_scatter(const_view in, view out, Stream& stream, reduction op = reduction::sum) {
    require_reducible(in);
    require_slice(call_kind::reduce_scatter, out, in);
    submit({call_kind::reduce_scatter, in, out, op}, stream);
  }

  /// `in` may be this rank's slice of `out`.
  void all_gather(const_view in, view out, Stream& stream) {
    require_slice(call_kind::all_gather, in, out);
    submit({call_kind::all_gather, in, out}, stream);
  }

  void broadcast(view data, int root, Stream& stream) {
    submit({.kind = call_kind::broadcast, .in = data, .out = data, .from = checked(root)}, stream);
  }

  /// Slice `r` of `in` goes to rank `r`; slice `r` of `out` comes from it.
  void all_to_all(const_view in, view out, Stream& stream) {
    require_slice(call_kind::all_to_all, in.slice(0, in.count() / ranks()), out);
    if (in.count() != out.count() || (in.count() > 0 && in.data() == out.data())) {
      throw config_error{"all_to_all needs two separate buffers of one size"};
    }
    submit({call_kind::all_to_all, in, out}, stream);
  }

  /// May hold up the stream until the peer receives. To swap data, use `send_receive`.
  void send(const_view in, int to, Stream& stream) {
    submit({.kind = call_kind::send_receive, .in = in, .to = other(to)}, stream);
  }

  void receive(view out, int from, Stream& stream) {
    submit({.kind = call_kind::send_receive, .out = out, .from = other(from)}, stream);
  }

  /// Both at once, so that a ring of them cannot deadlock.
  void send_receive(const_view in, int to, view out, int from, Stream& stream) {
    if ((to == rank_) != (from == rank_) || (to == rank_ && in.bytes() != out.bytes())) {
      throw config_error{"a rank that sends to itself must receive the same from itself"};
    }
    submit({call_kind::send_receive, in, out, reduction::sum, checked(to), checked(from)}, stream);
  }

  void barrier(Stream& stream) { submit({call_kind::barrier}, stream); }

 private:
  friend Backend;
  friend detail::call_hooks;

  collectives(int rank, int size) : rank_{rank}, size_{size} { checked(rank); }

  std::size_t ranks() const { return static_cast<std::size_t>(size_); }

  void submit(const call& request, Stream& stream) {
    if (observer_) observer_(request);
    detail::call_hooks::timed(*this, stream,
                              [&] { static_cast<Backend*>(this)->enqueue(request, stream); });
  }

  int checked(int peer) const {
    if (peer >= 0 && peer < size_) return peer;
    throw config_error{"there is no rank " + std::to_string(peer) + " in a communicator of " +
                       std::to_string(size_)};
  }

  int other(int peer) const {
    if (peer != rank_) return checked(peer);
    throw config_error{"a rank can reach itself only with send_receive"};
  }

  static void require_reducible(const_view data) {
    with_element_type(data.type(), [](auto /*zero*/) {});
  }

  void require_slice(call_kind kind, const_view slice, const_view whole) const {
    if (slice.type() == whole.type() && slice.count() * ranks() == whole.count()) return;
    const auto text = [](const_view data) {
      return std::to_string(data.count()) + " " + std::string{name_of(data.type())};
    };
    throw config_error{detail::name_of(kind) + ": " + std::to_string(size_) + " slices of " +
                       text(slice) + " do not make " + text(whole)};
  }

  int rank_;
  int size_;
  std::function<void(const call&)> observer_;
  detail::time_marker<Stream> timer_;
};

}  // namespace stint
