#pragma once

#include <exception>

#include <stint/comm/communicator.hpp>
#include <stint/comm/detail/call_hooks.hpp>
#include <stint/core/error.hpp>

namespace stint::detail {

/// The stream on which a component communicates beside the user's compute.
///
/// Its destructor returns only when neither stream uses the component's memory, so declare it after
/// that memory. If an exception destroys it, it aborts what is pending instead of waiting for
/// peers.
template <communicator Communicator>
class transfer_stream {
  using stream = stream_of<Communicator>;
  using event = typename Communicator::device_type::event;

 public:
  explicit transfer_stream(Communicator& group)
      : group_{&group},
        computed_{group.device()},
        transferred_{group.device()},
        side_{group.device()} {}

  transfer_stream(const transfer_stream&) = delete;
  transfer_stream& operator=(const transfer_stream&) = delete;

  ~transfer_stream() {
    exception_from([&] {
      if (std::uncaught_exceptions() > 0 && !(computed_.passed() && transferred_.passed())) abort();
    });
    exception_from([&] { computed_.synchronize(); });
    exception_from([&] { side_.synchronize(); });
  }

  stream& side() { return side_; }

  /// Later transfers start after the work that is on `compute` now.
  void follow(stream& compute) {
    computed_.record(compute);
    side_.wait(computed_);
  }

  /// Later work on `compute` starts after the transfers so far.
  void join(stream& compute) {
    transferred_.record(side_);
    call_hooks::timed(*group_, compute, [&] { compute.wait(transferred_); });
  }

  /// Calls `work`, which queues on both streams. If it throws, the peers are left in the middle of
  /// their transfers. So the group is aborted, and both streams are idle when the exception goes
  /// on.
  template <class Work>
  void queue(stream& compute, Work work) try {
    work();
    computed_.record(compute);
    transferred_.record(side_);
  } catch (...) {
    abort();
    exception_from([&] { compute.synchronize(); });
    exception_from([&] { side_.synchronize(); });
    throw;
  }

 private:
  /// The wait ends the calls of related communicators too, which `compute` may be waiting for.
  void abort() noexcept {
    group_->abort();
    exception_from([&] { group_->wait(); });
  }

  Communicator* group_;
  event computed_;
  event transferred_;
  stream side_;
};

}  // namespace stint::detail
