#pragma once

#include <condition_variable>
#include <functional>
#include <list>
#include <memory>
#include <mutex>
#include <optional>
#include <stop_token>
#include <string>
#include <utility>

#include <stint/core/detail/worker.hpp>
#include <stint/core/registration.hpp>
#include <stint/elastic/foreign_traffic.hpp>
#include <stint/elastic/rules.hpp>

namespace stint::detail {

/// Watches over one generation while the training thread may be blocked on the device. A fault
/// anywhere stops all traffic at once: the communicators through `stop_token`, and foreign traffic
/// through its own aborts.
class watchdog {
 public:
  using report = std::function<void(const std::string& cause)>;

  /// `on_fault` hears of the faults that begin here, and `on_fatal` of a stop that does not work.
  watchdog(const membership_rules& rules, const std::stop_token& ended, report on_fault,
           report on_fatal)
      : hang_timeout_{rules.hang_timeout},
        abort_timeout_{rules.abort_timeout},
        on_fault_{std::move(on_fault)},
        on_fatal_{std::move(on_fatal)},
        on_end_{ended, [this] { stop(); }},
        thread_{start_thread("stint-watchdog", [this] { keep_watch(); })} {}

  watchdog(const watchdog&) = delete;
  watchdog& operator=(const watchdog&) = delete;

  ~watchdog() {
    {
      const std::scoped_lock lock{shared_->mutex};
      closing_ = true;
    }
    shared_->changed.notify_all();
    thread_.join();
  }

  std::stop_token stop_token() const { return stop_.get_token(); }

  /// The registration's end waits for the traffic's abort, if that is running and not overdue.
  registration watch(foreign_traffic traffic) {
    const std::scoped_lock lock{shared_->mutex};
    const auto entry = shared_->entries.insert(shared_->entries.end(), {std::move(traffic)});
    if (stop_.stop_requested()) start_aborts();
    return registration{[all = shared_, entry] {
      std::unique_lock held{all->mutex};
      if (all->changed.wait_until(held, all->aborts_due, [&] { return !entry->aborting; })) {
        all->entries.erase(entry);
      }
    }};
  }

  /// Calls `wait`, which blocks on the device, under the hang timeout.
  void bound(const std::function<void()>& wait) {
    const auto set = [&](std::optional<instant> since) {
      const std::scoped_lock lock{shared_->mutex};
      waiting_since_ = since;
    };
    set(clock::now());
    const scope_exit clear{[&] { set(std::nullopt); }};
    wait();
  }

  /// Throws `regroup` unless all traffic is healthy and none has been stopped.
  void check() {
    std::unique_lock lock{shared_->mutex};
    if (const auto problem = first_problem()) throw regroup{*problem};
    if (stop_.stop_requested()) throw regroup{"the generation is over"};
  }

  /// Any thread may call these two.
  void fail(const std::string& cause) {
    if (!stop_.stop_requested()) on_fault_(cause);
    stop();
  }

  void stop() {
    stop_.request_stop();
    shared_->changed.notify_all();
  }

  /// After `stop`, waits for the aborts of foreign traffic. Throws `fatal_error` if one hangs.
  void settle() {
    std::unique_lock lock{shared_->mutex};
    start_aborts();
    shared_->changed.wait_until(lock, shared_->aborts_due, [&] { return aborting() == nullptr; });
    if (const auto cause = hopeless()) throw fatal_error{*cause};
  }

 private:
  static constexpr seconds tick{0.02};

  struct watched {
    foreign_traffic traffic;
    bool aborted = false;
    bool aborting = false;
  };

  /// Registrations and aborts can outlive the watchdog.
  struct shared_state {
    std::mutex mutex;
    std::condition_variable changed;
    std::list<watched> entries;
    instant aborts_due;
  };

  void keep_watch() {
    std::unique_lock lock{shared_->mutex};
    while (!closing_) {
      if (stop_.stop_requested()) start_aborts();
      if (const auto cause = hopeless()) {
        lock.unlock();
        return on_fatal_(*cause);
      }
      if (const auto problem = first_problem()) {
        lock.unlock();
        fail(*problem);
        lock.lock();
      } else {
        shared_->changed.wait_until(lock, deadline_after(tick));
      }
    }
  }

  bool has_waited(seconds limit) const {
    return waiting_since_ && elapsed_since(*waiting_since_) > limit;
  }

  std::optional<std::string> first_problem() const {
    if (stop_.stop_requested()) return std::nullopt;
    for (const auto& each : shared_->entries) try {
        const auto problem = each.traffic.check ? each.traffic.check() : std::nullopt;
        if (problem) return each.traffic.name + ": " + *problem;
      } catch (const std::exception& problem) {
        return each.traffic.name + ": " + problem.what();
      }
    if (has_waited(hang_timeout_)) return "the step's work on the device timed out";
    return std::nullopt;
  }

  const watched* aborting() const {
    for (const auto& each : shared_->entries) {
      if (each.aborting) return &each;
    }
    return nullptr;
  }

  std::optional<std::string> hopeless() const {
    if (const auto* late = aborting(); late != nullptr && clock::now() >= shared_->aborts_due) {
      return "the abort of " + late->traffic.name + " did not return";
    }
    if (has_waited(hang_timeout_ + abort_timeout_)) {
      return "the step's work on the device did not end although all traffic was aborted";
    }
    return std::nullopt;
  }

  void start_aborts() {
    for (auto& each : shared_->entries) {
      if (std::exchange(each.aborted, true) || !each.traffic.abort) continue;
      each.aborting = true;
      shared_->aborts_due = deadline_after(abort_timeout_);
      start_thread("stint-abort", [all = shared_, entry = &each] {
        try {
          entry->traffic.abort();
        } catch (...) {  // NOLINT(bugprone-empty-catch): work that is left meets a deadline.
        }
        const std::scoped_lock lock{all->mutex};
        entry->aborting = false;
        all->changed.notify_all();
      }).detach();
    }
  }

  seconds hang_timeout_;
  seconds abort_timeout_;
  report on_fault_;
  report on_fatal_;
  std::stop_source stop_;

  std::shared_ptr<shared_state> shared_ = std::make_shared<shared_state>();
  std::optional<instant> waiting_since_;
  bool closing_ = false;

  std::stop_callback<std::function<void()>> on_end_;
  std::thread thread_;
};

}  // namespace stint::detail
