#pragma once

#include <condition_variable>
#include <exception>
#include <functional>
#include <list>
#include <memory>
#include <mutex>
#include <optional>
#include <stop_token>
#include <string>
#include <utility>

#include <stint/core/detail/serial_executor.hpp>
#include <stint/core/registration.hpp>
#include <stint/elastic/detail/membership/member_link.hpp>
#include <stint/elastic/foreign_traffic.hpp>

namespace stint::detail {

/// Holds and calls the hooks that the program has given one generation for its foreign traffic. Any
/// thread may call.
class abort_hooks {
 public:
  explicit abort_hooks(seconds abort_timeout) : abort_timeout_{abort_timeout} {}

  /// The registration's end waits for the traffic's abort, if that is running and not overdue.
  registration add(foreign_traffic traffic) {
    const std::scoped_lock lock{shared_->mutex};
    const auto entry = shared_->entries.insert(shared_->entries.end(), {std::move(traffic)});
    return registration{[all = shared_, entry] {
      std::unique_lock held{all->mutex};
      if (all->changed.wait_until(held, all->aborts_due, [&] { return !entry->aborting; })) {
        all->entries.erase(entry);
      }
    }};
  }

  std::optional<std::string> first_problem() const {
    const std::scoped_lock lock{shared_->mutex};
    for (const auto& each : shared_->entries) try {
        const auto problem =
            each.traffic.check && !each.aborted ? each.traffic.check() : std::nullopt;
        if (problem) return each.traffic.name + ": " + *problem;
      } catch (const std::exception& problem) {
        return each.traffic.name + ": " + problem.what();
      }
    return std::nullopt;
  }

  /// Each runs once, on a thread of its own.
  /// Unless it `may_wait`, it does nothing while a check is running.
  void start_aborts(bool may_wait = true) {
    const auto lock = may_wait ? std::unique_lock{shared_->mutex}
                               : std::unique_lock{shared_->mutex, std::try_to_lock};
    if (!lock) return;
    for (auto& each : shared_->entries) {
      if (std::exchange(each.aborted, true) || !each.traffic.abort) continue;
      each.aborting = true;
      shared_->aborts_due = deadline_after(abort_timeout_);
      start_thread("stint-abort", [all = shared_, entry = &each] {
        try {
          entry->traffic.abort();
        } catch (...) {  // NOLINT(bugprone-empty-catch): work that is left meets a deadline.
        }
        const std::scoped_lock ended{all->mutex};
        entry->aborting = false;
        all->changed.notify_all();
      }).detach();
    }
  }

  void await_aborts() const {
    std::unique_lock lock{shared_->mutex};
    shared_->changed.wait_until(lock, shared_->aborts_due, [&] { return aborting() == nullptr; });
  }

  std::optional<std::string> overdue_abort() const {
    const std::scoped_lock lock{shared_->mutex};
    const auto* late = aborting();
    if (late == nullptr || clock::now() < shared_->aborts_due) return std::nullopt;
    return "the abort of " + late->traffic.name + " did not return";
  }

 private:
  struct watched {
    foreign_traffic traffic;
    bool aborted = false;
    bool aborting = false;
  };

  /// Registrations and aborts can outlive the watch.
  struct shared_state {
    std::mutex mutex;
    std::condition_variable changed;
    std::list<watched> entries;
    instant aborts_due;
  };

  const watched* aborting() const {
    for (const auto& each : shared_->entries) {
      if (each.aborting) return &each;
    }
    return nullptr;
  }

  seconds abort_timeout_;
  std::shared_ptr<shared_state> shared_ = std::make_shared<shared_state>();
};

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

  /// The protocol's thread calls it, so it waits for no hook. Whoever is running one calls
  /// `start_aborts` next.
  void stop() {
    stop_.request_stop();
    hooks_.start_aborts(false);
  }

  void start_aborts() { hooks_.start_aborts(); }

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
