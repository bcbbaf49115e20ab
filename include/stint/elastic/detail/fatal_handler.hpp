#pragma once

#include <cstdlib>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <utility>

#include <stint/elastic/detail/events/event_dispatcher.hpp>

namespace stint::detail {

/// Logs what this process cannot cure, and calls the handler for it once. Any thread may call.
class fatal_handler {
 public:
  fatal_handler(std::shared_ptr<event_dispatcher> events, const options& setup,
                std::function<void()> before_exit)
      : events_{std::move(events)},
        before_exit_{std::move(before_exit)},
        handler_{setup.on_fatal},
        host_{setup.host} {}

  void give_up(std::int64_t generation, const std::string& cause) {
    const std::scoped_lock lock{mutex_};
    if (cause_) return;
    cause_ = cause;
    event news{"fatal", generation};
    news.fields["cause"] = cause;
    news.fields["host"] = host_;
    news.fields["pid"] = std::int64_t{::getpid()};
    events_->record(news);
    before_exit_();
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
  std::function<void()> before_exit_;
  std::function<void(const std::string&)> handler_;
  std::string host_;
  std::mutex mutex_;
  std::optional<std::string> cause_;
};

}  // namespace stint::detail
