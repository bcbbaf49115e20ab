#pragma once

#include <fmt/core.h>
#include <algorithm>

#include <cstdint>
#include <functional>
#include <mutex>
#include <optional>
#include <stop_token>
#include <string>
#include <utility>

#include <stint/core/detail/periodic_timer.hpp>
#include <stint/elastic/detail/membership/client.hpp>
#include <stint/elastic/detail/watchdog/abort_hooks.hpp>
#include <stint/elastic/detail/watchdog/flight_recorder.hpp>

namespace stint::detail {

/// Watches over one generation while the training thread may be blocked. It declares a stall when
/// that thread makes no progress. A fault anywhere stops all traffic at once: the communicators
/// through `stop_token`, and foreign traffic through its own aborts.
class watchdog {
 public:
  using report = std::function<void(const std::string& cause)>;
  /// The name of a group that has a call under way, if any has.
  using pending_probe = std::function<std::optional<std::string>()>;

  /// All are called on the watchdog's thread.
  struct listeners {
    report on_fatal;  ///< Of a stop that does not work.
    /// When half of the time that makes a stall has passed, and when progress follows after all.
    std::function<void(bool is_overdue)> on_suspicion;
    std::function<void()> on_stop;
  };

  watchdog(const membership_rules& rules, membership_client& control, const generation_view& place,
           listeners to)
      : hang_timeout_{rules.hang_timeout},
        abort_timeout_{rules.abort_timeout},
        control_{&control},
        generation_{place.generation},
        to_{std::move(to)},
        foreign_{rules.abort_timeout},
        allowance_{rules.hang_timeout},
        timer_{"stint-watchdog", [this] { return keep_watch(); }},
        on_end_{place.stop, [this] { stop(); }} {}

  std::stop_token stop_token() const { return stop_.get_token(); }
  flight_recorder& calls() { return calls_; }

  registration watch(foreign_traffic traffic) {
    auto entry = foreign_.add(std::move(traffic));
    if (stop_.stop_requested()) foreign_.start_aborts();
    return entry;
  }

  void probe_with(pending_probe probe) {
    const std::scoped_lock lock{mutex_};
    probe_ = std::move(probe);
  }

  /// From now on, others may keep this rank waiting for `allowance`.
  void progress(seconds allowance) {
    const std::scoped_lock lock{mutex_};
    allowance_ = allowance;
    last_sign_ = clock::now();
  }

  /// The time since the last call, less what any rank spent in declared sections.
  seconds lap() {
    const std::scoped_lock lock{mutex_};
    const auto begun = std::exchange(lap_begun_, clock::now());
    return std::max(seconds{0}, seconds{lap_begun_ - begun} - std::exchange(excused_, {}));
  }

  /// Calls `wait`, which the end of the generation must be able to cut short.
  void bound(const char* what, const std::function<void()>& wait, bool is_on_device = true) {
    const auto set = [&](const char* name) {
      const std::scoped_lock lock{mutex_};
      awaited_ = name;
      device_wait_begun_ =
          name != nullptr && is_on_device ? std::optional{clock::now()} : std::nullopt;
      if (name != nullptr) last_sign_ = clock::now();
    };
    set(what);
    const scope_exit clear{[&] { set(nullptr); }};
    wait();
  }

  /// What the training thread is waiting for, if anything. Any thread may call.
  std::optional<std::string> awaited() {
    const std::scoped_lock lock{mutex_};
    const auto pending = probe_ ? probe_() : std::nullopt;
    return pending || awaited_ != nullptr ? std::optional{name_of_wait(pending)} : std::nullopt;
  }

  /// Throws `regroup` unless all traffic is healthy and none has been stopped.
  void check() const {
    if (stop_.stop_requested()) throw regroup{"the generation is over"};
    if (const auto problem = foreign_.first_problem()) throw regroup{*problem};
  }

  /// Any thread may call these two.
  void fail(const std::string& cause) {
    if (!stop_.stop_requested()) control_->abandon(generation_, fault_kind::reported, cause);
    stop();
  }

  void stop() {
    stop_.request_stop();
    timer_.wake();
  }

  /// After `stop`, waits for the aborts of foreign traffic. Throws `fatal_error` if one hangs.
  void settle() {
    foreign_.start_aborts();
    foreign_.await_aborts();
    if (const auto cause = foreign_.overdue_abort()) throw fatal_error{*cause};
  }

 private:
  static constexpr seconds tick{0.02};
  /// A longer gap between ticks means that the whole process was frozen.
  static constexpr seconds longest_gap{1};

  seconds keep_watch() {
    if (stop_.stop_requested()) {
      wind_up();
    } else if (const auto problem = foreign_.first_problem()) {
      fail(*problem);
    } else if (const auto cause = stalled_ ? std::nullopt : stall()) {
      stalled_ = true;
      control_->abandon(generation_, fault_kind::stalled, *cause);
    } else if (stalled_ && control_->has_ended(generation_)) {
      stop();  // It had ended in order, which stops nothing.
    } else if (std::exchange(was_overdue_, is_overdue_) != is_overdue_) {
      to_.on_suspicion(is_overdue_);
    }
    return tick;
  }

  std::optional<std::string> stall() {
    const std::scoped_lock lock{mutex_};
    const auto now = clock::now();
    const auto total = calls_.total_calls();
    const seconds gap = now - std::exchange(last_tick_, now);
    const bool is_in_section = control_->is_in_section() || gap > longest_gap;
    if (std::exchange(total_calls_, total) != total || is_in_section) last_sign_ = now;
    if (is_in_section) excused_ += gap;

    const auto pending = probe_ ? probe_() : std::nullopt;
    was_waiting_ = pending || awaited_ != nullptr;
    is_overdue_ = now - last_sign_ > allowance_ / 2;
    const auto limit = was_waiting_ ? allowance_ : hang_timeout_;
    if (now - last_sign_ <= limit) return std::nullopt;
    if (!was_waiting_) return fmt::format("no collective or commit in {:.3g} s", limit.count());
    return fmt::format("{} timed out after {:.3g} s", name_of_wait(pending), limit.count());
  }

  std::string name_of_wait(const std::optional<std::string>& pending) const {
    return pending ? calls_.last_call_on(pending->empty() ? "the world" : *pending) : awaited_;
  }

  void wind_up() {
    if (!stopped_at_) {
      stopped_at_ = clock::now();
      // An abort can take long, and a rank that was waiting is not the one that others waited for.
      if (was_waiting_) control_->mark_responsive(generation_);
      foreign_.start_aborts();
      to_.on_stop();
    }
    foreign_.start_aborts();
    auto cause = foreign_.overdue_abort();
    if (const std::scoped_lock lock{mutex_};
        !cause && device_wait_begun_ &&
        elapsed_since(std::max(*device_wait_begun_, *stopped_at_)) > abort_timeout_) {
      cause = "the step's work on the device did not end although all traffic was aborted";
    }
    if (cause && to_.on_fatal) std::exchange(to_.on_fatal, nullptr)(*cause);
  }

  seconds hang_timeout_;
  seconds abort_timeout_;
  membership_client* control_;
  std::int64_t generation_;
  listeners to_;
  std::stop_source stop_;
  abort_hooks foreign_;
  flight_recorder calls_;

  std::mutex mutex_;
  pending_probe probe_;
  seconds allowance_;
  instant last_sign_ = clock::now();
  instant lap_begun_ = last_sign_;
  seconds excused_{};
  const char* awaited_ = nullptr;
  std::optional<instant> device_wait_begun_;

  // Only the watchdog's thread uses these.
  instant last_tick_ = last_sign_;
  std::uint64_t total_calls_ = 0;
  bool was_waiting_ = false;
  bool is_overdue_ = false;
  bool was_overdue_ = false;
  bool stalled_ = false;
  std::optional<instant> stopped_at_;

  periodic_timer timer_;
  std::stop_callback<std::function<void()>> on_end_;
};

}  // namespace stint::detail
