#pragma once

#include <algorithm>
#include <cstddef>
#include <string>
#include <vector>

#include <stint/comm/call.hpp>

// Takes operations apart into the simpler calls that backends run.
namespace stint::detail {

/// Calls `action(in, out)` for each send of a rank to itself and the receive that it matches.
template <class Action>
void for_each_local_transfer(const operation& request, int rank, Action action) {
  const auto end = request.receives.end();
  auto receive = std::ranges::find(request.receives, rank, &incoming::from);
  bool is_matched = true;
  for (const auto& send : request.sends) {
    if (send.to != rank) continue;
    is_matched = receive != end && receive->data.bytes() == send.data.bytes();
    if (!is_matched) break;
    action(send.data, receive->data);
    receive = std::ranges::find(receive + 1, end, rank, &incoming::from);
  }
  if (is_matched && receive == end) return;
  throw config_error{"a rank that sends to itself must receive the same from itself"};
}

/// An all-gather with `counts` as a broadcast of each slice, or a reduce-scatter as a reduction of
/// each slice `to` its owner. Empty slices are left out. Unlike in a basic call, `in` and `out` may
/// differ on the owner, and the others have no `out` for a reduction.
inline std::vector<call> calls_per_slice(const operation& request, int rank) {
  std::vector<call> calls;
  std::size_t first = 0;
  for (int owner = 0; const auto count : request.counts) {
    if (count > 0 && request.kind == call_kind::all_gather) {
      const auto slice = request.out.slice(first, count);
      calls.push_back({.kind = call_kind::broadcast,
                       .in = owner == rank ? request.in : const_view{slice},
                       .out = slice,
                       .from = owner});
    } else if (count > 0) {
      calls.push_back({call_kind::reduce_scatter, request.in.slice(first, count),
                       owner == rank ? request.out : view{}, request.op, owner});
    }
    first += count;
    ++owner;
  }
  return calls;
}

[[noreturn]] inline void refuse_operation(const std::string& what) {
  throw config_error{"this communicator does not have " + what +
                     ": its `enqueue` takes a stint::call, and would need a stint::operation"};
}

/// The transfers between different ranks as calls of `send_receive`. A collective's go in rounds,
/// each to the rank that is one further ahead and from the rank that is one further behind.
inline void append_transfers(const operation& request, position place, std::vector<call>& calls) {
  const bool is_batch = request.kind == call_kind::send_receive;
  std::vector<call> rounds(static_cast<std::size_t>(place.count), {call_kind::send_receive});
  const auto take_round = [&](int distance, int call::* peer) -> call& {
    auto& round = rounds[static_cast<std::size_t>(is_batch ? 0 : distance % place.count)];
    // No order of them is safe against every way in which the peers may group theirs.
    if (round.*peer != call::nobody) refuse_operation("batches of several sends or receives");
    return round;
  };
  for (const auto& [data, to] : request.sends) {
    if (to == place.index) continue;
    auto& round = take_round(place.count + to - place.index, &call::to);
    round.in = data;
    round.to = to;
  }
  for (const auto& [data, from] : request.receives) {
    if (from == place.index) continue;
    auto& round = take_round(place.count + place.index - from, &call::from);
    round.out = data;
    round.from = from;
  }
  for (const auto& each : rounds) {
    if (each.to != call::nobody || each.from != call::nobody) calls.push_back(each);
  }
}

/// The basic calls that do `request` when they run one after another. What would need memory of its
/// own, or could deadlock, is refused.
inline std::vector<call> basic_calls_for(const operation& request, position place) {
  if (request.is_basic()) return {static_cast<const call&>(request)};
  if (request.op == reduction::average) refuse_operation("reduction::average");
  if (request.kind == call_kind::reduce_scatter) {
    refuse_operation(request.to == call::nobody ? "reduce_scatter with unequal counts" : "reduce");
  }
  std::vector<call> calls;
  const auto copy = [&](const_view in, view out) {
    if (in.data() == out.data()) return;
    calls.push_back({call_kind::send_receive, in, out, reduction::sum, place.index, place.index});
  };
  if (request.has_transfers()) {
    for_each_local_transfer(request, place.index, copy);
    append_transfers(request, place, calls);
    return calls;
  }
  for (auto& broadcast : calls_per_slice(request, place.index)) {
    copy(broadcast.in, broadcast.out);
    broadcast.in = broadcast.out;
    calls.push_back(broadcast);
  }
  return calls;
}

}  // namespace stint::detail
