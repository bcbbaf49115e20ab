#pragma once

#include <cstdint>
#include <cstdlib>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include <stint/core/detail/crash_handler.hpp>
#include <stint/elastic/detail/event_dispatcher.hpp>

namespace stint::detail {

/// Ends a process that cannot go on but can be replaced: logs why, and calls `options::on_fatal`
/// once. Any thread may call.
class fatal_handler {
 public:
  fatal_handler(std::shared_ptr<event_dispatcher> events, std::string host,
                std::function<void(const std::string&)> on_fatal)
      : events_{std::move(events)}, handler_{std::move(on_fatal)}, host_{std::move(host)} {
    crash_handler::install();  // For a program without `guarded_main`.
  }

  /// Adds something that must be logged or written first. It may outlive the job.
  void before_exit(std::function<void()> action) {
    const std::scoped_lock lock{mutex_};
    before_exit_.push_back(std::move(action));
  }

  void give_up(std::int64_t generation, const std::string& cause) {
    const std::scoped_lock lock{mutex_};
    if (cause_) return;
    cause_ = cause;
    events_->record({"fatal",
                     generation,
                     {{"cause", cause}, {"host", host_}, {"pid", std::int64_t{::getpid()}}}});
    for (const auto& action : before_exit_) action();
    events_->flush();
    if (!handler_) std::_Exit(exit_status::replace_me);
    try {
      handler_(cause);
    } catch (...) {  // NOLINT(bugprone-empty-catch): the job's calls throw instead.
    }
  }

  [[noreturn]] void leave(std::int64_t generation, const std::string& cause) {
    give_up(generation, cause);
    throw fatal_error{cause};
  }

  /// For when the handler has returned.
  void throw_if_given_up() {
    const std::scoped_lock lock{mutex_};
    if (cause_) throw fatal_error{*cause_};
  }

 private:
  std::shared_ptr<event_dispatcher> events_;
  std::vector<std::function<void()>> before_exit_;
  std::function<void(const std::string&)> handler_;
  std::string host_;
  std::mutex mutex_;
  std::optional<std::string> cause_;
};

}  // namespace stint::detail
