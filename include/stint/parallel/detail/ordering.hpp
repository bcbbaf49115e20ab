#pragma once

#include <concepts>

#include <stint/comm/communicator.hpp>
#include <stint/comm/detail/call_hooks.hpp>
#include <stint/device/cpu.hpp>

namespace stint::detail {

/// Holds back a user's callback until `point` has passed, and counts that as waiting for `group`.
///
/// On the CPU a callback may compute on the calling thread, so it is that thread which waits.
template <communicator Communicator>
void hold_back(Communicator& group, stream_of<Communicator>& compute,
               const typename Communicator::device_type::event& point) {
  call_hooks::timed(group, compute, [&] {
    if constexpr (std::same_as<typename Communicator::device_type, cpu>) {
      point.synchronize();
    } else {
      compute.wait(point);
    }
  });
}

}  // namespace stint::detail
