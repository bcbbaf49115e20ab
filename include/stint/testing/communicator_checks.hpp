#pragma once

#include <thread>

#include <stint/testing/detail/communicator_trial.hpp>

// What every communicator must do. All ranks call these, and each throws `error` with the promise
// that was broken. They suit any test framework.
namespace stint::testing {

/// Every call against arithmetic, at many sizes and dtypes; bad arguments; splits; the reducer.
template <communicator Communicator>
void check_collectives(Communicator& comm) {
  detail::communicator_trial{comm}.run();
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
  detail::require_kept(detail::throws<regroup>([&] { comm.wait(); }),
                       "wait throws regroup after an abort");
  detail::require_kept(!detail::throws<error>([&] { comm.barrier(stream); }),
                       "a call after a failure does not throw");
  detail::require_kept(detail::throws<regroup>([&] { comm.wait(); }), "a failure stays");
  stream.synchronize();
}

}  // namespace stint::testing
