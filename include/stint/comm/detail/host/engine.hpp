#pragma once

#include <sched.h>

#include <functional>
#include <memory>
#include <optional>
#include <stop_token>

#include <boost/asio/executor_work_guard.hpp>

#include <stint/comm/detail/call_queue.hpp>
#include <stint/comm/detail/host/algorithms.hpp>
#include <stint/comm/detail/host/progress_engine.hpp>

namespace stint::detail {

/// The implementation behind `stint::host`. It owns the pipes, and runs each call's schedules to
/// their end. Its destructor aborts, and waits until the running call has returned.
class host_engine {
 public:
  explicit host_engine(const bootstrap& setup)
      : setup_{setup},
        pipes_{std::in_place, reactor_, setup},
        algorithms_{{setup.rank, pipes_->layout()}, [this](const schedule& plan) { run(plan); }},
        on_stop_{setup.stop, [this] { calls_->abort(); }} {
    setup_.exchange = nullptr;
  }

  host_engine(const host_engine&) = delete;
  host_engine& operator=(const host_engine&) = delete;
  ~host_engine() { calls_->close(); }

  const bootstrap& setup() const { return setup_; }
  call_queue& calls() { return *calls_; }

  void perform(const call& request) { algorithms_.perform(request); }

 private:
  /// A sleep and a wake-up cost about this much, so it is worth polling for as long.
  static constexpr seconds spin_time{50e-6};

  /// Closing the pipes fails the peers' calls too, so that none waits for its timeout.
  void shut_down(bool is_idle) {
    reactor_.stop();
    if (is_idle) pipes_.reset();
  }

  void run(const schedule& plan) {
    pipes_.value().refuse_unknown_connections();
    progress_engine transfer{plan, pipes_.value()};
    auto last_moved = clock::now();
    while (!transfer.finished()) {
      calls_->throw_if_aborted();
      const bool may_sleep = elapsed_since(last_moved) > spin_time;
      if (transfer.advance(may_sleep)) {
        last_moved = clock::now();
      } else if (!may_sleep) {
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
  std::shared_ptr<call_queue> calls_ =
      std::make_shared<call_queue>([this](bool is_idle) { shut_down(is_idle); });
  std::stop_callback<std::function<void()>> on_stop_;
};

}  // namespace stint::detail
