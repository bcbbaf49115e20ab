#pragma once

#include <condition_variable>
#include <exception>
#include <list>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <utility>

#include <stint/core/detail/serial_executor.hpp>
#include <stint/core/registration.hpp>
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
  void start_aborts() {
    const std::scoped_lock lock{shared_->mutex};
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

}  // namespace stint::detail
