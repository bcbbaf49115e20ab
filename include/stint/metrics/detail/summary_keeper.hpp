#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <exception>
#include <memory>
#include <stop_token>
#include <utility>

#include <stint/core/detail/serial_executor.hpp>
#include <stint/core/time.hpp>
#include <stint/metrics/ledger.hpp>

namespace stint::detail {

/// Keeps the summary of a run's log up to date from a thread of its own, for the process that logs
/// the steps. After each update it rests twenty times as long as that took, up to ten minutes.
class summary_keeper {
 public:
  explicit summary_keeper(any_store run) : run_{std::move(run)} {}
  summary_keeper(const summary_keeper&) = delete;
  summary_keeper& operator=(const summary_keeper&) = delete;
  ~summary_keeper() { stop_.request_stop(); }

  /// One thread calls this, and it never waits.
  void count_step() {
    if (!pace_) pace_ = std::make_shared<pace>();
    ++steps_;
    if (pace_->is_busy) return;
    const seconds idle = elapsed_since(pace_->finished);
    if (idle < pace_->rest || (idle < interval && steps_ < steps_per_update)) return;
    steps_ = 0;
    pace_->is_busy = true;
    // In a longer pause, another process may have been the keeper.
    thread_.post([run = run_, since_last = std::min(idle, 2 * interval), stop = stop_.get_token(),
                  shared = pace_] {
      const auto begun = clock::now();
      try {
        update_summary(run, since_last, stop);
      } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): readers then read more.
      }
      shared->rest = std::min(20 * elapsed_since(begun), seconds{600});
      shared->finished = clock::now();
      shared->is_busy = false;
    });
  }

 private:
  static constexpr seconds interval{30};
  static constexpr int steps_per_update = 2048;

  /// The updating thread owns the times while `is_busy`.
  struct pace {
    std::atomic<bool> is_busy = false;
    instant finished = clock::now();
    seconds rest{};
  };

  any_store run_;
  std::shared_ptr<pace> pace_;
  std::int64_t steps_ = 0;
  std::stop_source stop_;
  serial_executor thread_{"stint-summary", seconds{2}};
};

}  // namespace stint::detail
