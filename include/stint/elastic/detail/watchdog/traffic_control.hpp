#pragma once

#include <functional>
#include <stop_token>
#include <string>
#include <utility>

#include <stint/elastic/detail/membership/member_link.hpp>
#include <stint/elastic/detail/watchdog/abort_hooks.hpp>

namespace stint::detail {

/// Stops all of a generation's traffic at once when there is a fault anywhere: the communicators
/// through `stop_token`, and foreign traffic through its abort hooks. Any thread may call.
class traffic_control {
 public:
  traffic_control(member_link& link, const std::stop_token& fault, seconds abort_timeout)
      : link_{&link}, hooks_{abort_timeout}, on_fault_{fault, [this] { stop(); }} {}

  std::stop_token stop_token() const { return stop_.get_token(); }
  bool is_stopped() const { return stop_.stop_requested(); }
  const abort_hooks& foreign() const { return hooks_; }

  registration watch(foreign_traffic traffic) {
    auto entry = hooks_.add(std::move(traffic));
    if (is_stopped()) hooks_.start_aborts();
    return entry;
  }

  /// Throws `regroup` unless all traffic is healthy and none has been stopped.
  void check() const {
    if (is_stopped()) throw regroup{"the generation is over"};
    if (const auto problem = hooks_.first_problem()) throw regroup{*problem};
  }

  /// Ends the generation for a fault of some traffic.
  void fail(const std::string& cause) {
    if (!is_stopped()) link_->abandon(fault_kind::reported, cause);
    stop();
  }

  void stop() {
    stop_.request_stop();
    hooks_.start_aborts();
  }

  /// After `stop`. Throws `fatal_error` if an abort hook does not return.
  void await_aborts() {
    hooks_.start_aborts();
    hooks_.await_aborts();
    if (const auto cause = hooks_.overdue_abort()) throw fatal_error{*cause};
  }

 private:
  member_link* link_;
  std::stop_source stop_;
  abort_hooks hooks_;
  std::stop_callback<std::function<void()>> on_fault_;
};

}  // namespace stint::detail
