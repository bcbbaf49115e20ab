#pragma once

#include <exception>
#include <stdexcept>

namespace stint {

/// The base of everything the library throws. Only `regroup` is cured by joining again.
struct error : std::runtime_error {
  using std::runtime_error::runtime_error;
};

/// The generation is over, or a communicator lost a peer.
struct regroup : error {
  using error::error;
};

/// Bad usage or input: running the same thing again fails the same way.
struct config_error : error {
  using error::error;
};

/// A store could not do what was asked. It says nothing about what the store holds.
struct storage_error : error {
  using error::error;
};

/// Stored bytes are missing or are not the ones that were written.
struct damage_error : error {
  using error::error;
};

/// The process cannot go on, but another could: its GPU is lost, or an abort did not return.
struct fatal_error : error {
  using error::error;
};

/// The same fault keeps coming back, so that neither regrouping nor a new process would help.
struct no_progress : error {
  using error::error;
};

/// The scheduler wants the job's machines back. All that was committed has been saved, and the
/// same command goes on from there.
struct preempted : error {
  using error::error;
};

/// The exit statuses by which a process tells its launcher what to do next.
namespace exit_status {
inline constexpr int success = 0;
inline constexpr int failure = 1;
inline constexpr int bad_input = 2;
inline constexpr int replace_me = 75;
inline constexpr int give_up = 79;
inline constexpr int requeue = 85;
}  // namespace exit_status

namespace detail {

/// Runs `action`, and returns what it threw, or null.
std::exception_ptr exception_from(const auto& action) noexcept try {
  action();
  return nullptr;
} catch (...) {
  return std::current_exception();
}

}  // namespace detail

}  // namespace stint
