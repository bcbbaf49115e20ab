#pragma once

#include <future>
#include <stop_token>
#include <thread>

#include <stint/testing/detail/communicator_suite.hpp>
#include <stint/testing/detail/operation_suite.hpp>

// Conformance checks for the author of a communicator. All ranks call them, and each throws `error`
// with the promise that was broken, so they suit any test framework.
namespace stint::testing {

/// Every call against arithmetic, at many sizes and dtypes; bad arguments; splits; the reducer.
template <communicator Communicator>
void check_collectives(Communicator& comm) {
  detail::communicator_suite<Communicator>{comm}.run();
  if constexpr (requires { Communicator::has_all_calls(); }) {
    detail::operation_suite<Communicator>{comm}.run();
  }
}

/// An abort from another thread ends a call that no peer answers, and later calls do nothing. It
/// needs two ranks or more, and a communicator whose earlier calls have ended on all of them.
template <communicator Communicator>
void check_abort(Communicator& comm) {
  const buffer<float> data{comm.device(), 1};
  stream_of<Communicator> stream{comm.device()};
  const std::jthread aborter{[&] {
    std::this_thread::sleep_for(seconds{0.1});
    comm.abort();
  }};
  comm.receive(data, (comm.rank() + 1) % comm.size(), stream);
  detail::require_that(detail::throws<regroup>([&] { comm.wait(); }),
                       "wait throws regroup after an abort");
  detail::require_that(!detail::throws<error>([&] { comm.barrier(stream); }),
                       "a call after a failure does not throw");
  detail::require_that(detail::throws<regroup>([&] { comm.wait(); }), "a failure stays");
  stream.synchronize();
}

/// A stop request ends a call on a split, which is how a job frees its ranks, and `is_busy` tells
/// of that call. It makes the communicator, of two ranks or more, and goes on using
/// `setup.exchange`.
template <communicator Communicator>
void check_stop(bootstrap setup, const typename Communicator::device_type& device) {
  const buffer<float> data{device, 1};
  stream_of<Communicator> stream{device};
  std::stop_source stop;
  setup.stop = stop.get_token();
  Communicator world{setup, device};
  auto part = world.split(0, 0);
  part.receive(data, (part.rank() + 1) % part.size(), stream);
  bool is_busy = true;
  if constexpr (requires { part.is_busy(); }) is_busy = part.is_busy();
  setup.exchange("");
  stop.request_stop();
  auto waiting = std::async(std::launch::async, [&] { part.wait(); });
  const bool has_ended = waiting.wait_for(seconds{30}) == std::future_status::ready;
  part.abort();
  detail::require_that(detail::throws<regroup>([&] { waiting.get(); }) && has_ended,
                       "a stop request aborts all that were split off");
  detail::require_that(is_busy, "is_busy is true while a call is pending");
}

}  // namespace stint::testing
