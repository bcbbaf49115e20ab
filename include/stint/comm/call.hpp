#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include <stint/comm/communicator.hpp>
#include <stint/core/error.hpp>

// How a call on a communicator is described to its backend.
namespace stint {

/// A send in a batch.
struct outgoing {
  const_view data;
  int to;
};

/// A receive in a batch.
struct incoming {
  view data;
  int from;
};

enum class call_kind : std::uint8_t {
  all_reduce,
  reduce_scatter,
  all_gather,
  broadcast,
  all_to_all,
  send_receive,
  barrier
};

/// One of the basic calls, which every backend has, with arguments that have been checked. `in` and
/// `out` are the same for an all-reduce or a broadcast. A lone send or receive has `nobody` on its
/// other side. Slices are equal, and `op` is never `average`.
struct call {
  static constexpr int nobody = -1;

  call_kind kind = call_kind::barrier;
  const_view in{};
  view out{};
  reduction op = reduction::sum;
  int to = nobody;
  int from = nobody;  ///< Also the root of a broadcast.
};

/// Any call on a communicator. Beyond the basic ones there are averages, and these:
///
/// | Call | `kind` | Told by |
/// |---|---|---|
/// | Unequal slices | `all_gather`, `reduce_scatter`, `all_to_all` | `counts` |
/// | `reduce` | `reduce_scatter` | `to` is the root, whose slice in `counts` is the whole |
/// | `gather` | `all_gather` | `to` is the root |
/// | A batch | `send_receive` | Both `to` and `from` are `nobody` |
struct operation : call {
  /// The elements in each rank's slice. For an all-to-all, the slices of `in`.
  std::vector<std::size_t> counts{};
  /// The transfers that make up a send, a receive, a batch, an all-to-all or a gather, including
  /// empty transfers and those of a rank to itself. They must all progress together.
  std::vector<outgoing> sends{};
  std::vector<incoming> receives{};

  bool has_transfers() const { return !sends.empty() || !receives.empty(); }

  /// The root of a broadcast, a `reduce` or a `gather`, or else `nobody`.
  int root() const {
    if (kind == call_kind::send_receive) return nobody;
    return kind == call_kind::broadcast ? from : to;
  }

  /// Whether the members of `call` say all.
  bool is_basic() const {
    if (kind == call_kind::send_receive) return to != nobody || from != nobody;
    return to == nobody && counts.empty() && op != reduction::average;
  }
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

inline std::string name_of(call_kind kind, int root = call::nobody) {
  if (root != call::nobody && kind == call_kind::reduce_scatter) return "reduce";
  if (root != call::nobody && kind == call_kind::all_gather) return "gather";
  constexpr std::array names{"all_reduce", "reduce_scatter", "all_gather", "broadcast",
                             "all_to_all", "send/receive",   "barrier"};
  return names.at(static_cast<std::size_t>(kind));
}

inline std::string name_of(const operation& request) {
  return name_of(request.kind, request.root());
}

inline std::string name_of(reduction op) {
  return std::array{"sum", "min", "max", "average"}.at(static_cast<std::size_t>(op));
}

/// Such as "8 F32".
inline std::string elements_text(std::size_t count, dtype type) {
  return std::to_string(count) + " " + std::string{stint::name_of(type)};
}

}  // namespace detail
}  // namespace stint
