#pragma once

#include <sched.h>

#include <atomic>
#include <condition_variable>
#include <exception>
#include <functional>
#include <mutex>
#include <optional>
#include <stop_token>

#include <boost/asio/executor_work_guard.hpp>

#include <stint/comm/detail/algorithms.hpp>
#include <stint/comm/detail/pump.hpp>

namespace stint::detail {

/// Runs a host communicator's calls in the order that they were made, on whichever stream's
/// thread each was queued, and keeps the first failure.
class host_engine {
 public:
  explicit host_engine(const bootstrap& setup)
      : setup_{setup},
        pipes_{std::in_place, reactor_, setup},
        algorithms_{{setup.rank, pipes_->layout()}, [this](const schedule& plan) { run(plan); }},
        on_stop_{setup.stop, [this] { abort(); }} {
    setup_.exchange = nullptr;
  }

  const bootstrap& setup() const { return setup_; }

  std::uint64_t take_ticket() {
    const std::scoped_lock lock{mutex_};
    return issued_++;
  }

  void perform(const call& request, std::uint64_t ticket) noexcept {
    std::unique_lock lock{mutex_};
    changed_.wait(lock, [&] { return failure_ || completed_ == ticket; });
    if (failure_) return;
    running_ = true;
    lock.unlock();
    std::exception_ptr problem;
    try {
      algorithms_.perform(request);
    } catch (...) {
      problem = std::current_exception();
    }
    lock.lock();
    running_ = false;
    ++completed_;
    if (problem || failure_) fail(problem);
    changed_.notify_all();
  }

  /// Returns once no call uses, or will use, the caller's buffers.
  std::exception_ptr settle() noexcept {
    std::unique_lock lock{mutex_};
    changed_.wait(lock, [&] { return !running_ && (failure_ || completed_ == issued_); });
    return failure_;
  }

  bool is_busy() {
    const std::scoped_lock lock{mutex_};
    return !failure_ && completed_ != issued_;
  }

  void abort() noexcept {
    const std::scoped_lock lock{mutex_};
    fail(std::make_exception_ptr(regroup{"the communicator was aborted"}));
    changed_.notify_all();
  }

 private:
  /// A sleep and a wake-up cost about this much, so it is worth polling for as long.
  static constexpr seconds spin_time{50e-6};

  /// Closing the pipes fails the peers' calls too, so that none waits for its timeout.
  void fail(const std::exception_ptr& problem) {
    if (!failure_) failure_ = problem;
    failed_ = true;
    reactor_.stop();
    if (!running_) pipes_.reset();
  }

  void run(const schedule& plan) {
    pipes_.value().turn_strangers_away();
    pump transfer{plan, pipes_.value()};
    auto last_moved = clock::now();
    while (!transfer.finished()) {
      if (failed_) throw regroup{"the communicator was aborted"};
      const bool sleepy = elapsed_since(last_moved) > spin_time;
      if (transfer.advance(sleepy)) {
        last_moved = clock::now();
      } else if (!sleepy) {
        ::sched_yield();
      } else if (const auto deadline = deadline_after(setup_.timeout, last_moved);
                 reactor_.run_one_until(deadline) == 0 && clock::now() >= deadline) {
        throw regroup{plan.sending.text() + " timed out waiting for rank " +
                      std::to_string(transfer.awaited_rank())};
      }
    }
  }

  bootstrap setup_;
  asio::io_context reactor_{1};
  asio::executor_work_guard<asio::io_context::executor_type> keep_open_{reactor_.get_executor()};
  std::optional<pipe_network> pipes_;
  host_algorithms algorithms_;

  std::mutex mutex_;
  std::condition_variable changed_;
  std::uint64_t issued_ = 0;
  std::uint64_t completed_ = 0;
  bool running_ = false;
  std::exception_ptr failure_;
  std::atomic<bool> failed_ = false;
  std::stop_callback<std::function<void()>> on_stop_;
};

}  // namespace stint::detail
