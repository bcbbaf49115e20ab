#pragma once

#include <unistd.h>

#include <atomic>
#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <utility>

#include <stint/core/detail/serial_executor.hpp>

namespace stint::detail {

/// Writes the launcher's standard output or error on a thread of its own, so that a reader that has
/// gone or stalled can lose text but never block the job. Any thread may call.
class output_queue {
 public:
  explicit output_queue(int fd) : fd_{fd} {}

  void write(std::string text) {
    const bool is_full = *queued_bytes_ > most_bytes;
    if (is_dropping_.exchange(is_full) && is_full) return;
    if (is_full) text = "\nstint: output is left out here, since its reader is 64 MiB behind\n";
    *queued_bytes_ += text.size();
    executor_.post([fd = fd_, queued = queued_bytes_, text = std::move(text)] {
      for (std::string_view rest = text; !rest.empty();) {
        const auto written = ::write(fd, rest.data(), rest.size());
        if (written <= 0) break;
        rest.remove_prefix(static_cast<std::size_t>(written));
      }
      *queued -= text.size();
    });
  }

  /// Queues a function that prints by itself, in order with the text.
  void call(std::function<void()> print) {
    executor_.post([print = std::move(print)] {
      try {
        print();
      } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): nobody would read of it.
      }
    });
  }

  /// Waits for the queue to empty. False at the timeout.
  bool drain(seconds timeout) const { return executor_.drain(timeout); }

 private:
  static constexpr std::size_t most_bytes = std::size_t{64} << 20U;

  int fd_;
  std::atomic<bool> is_dropping_ = false;
  std::shared_ptr<std::atomic<std::size_t>> queued_bytes_ =
      std::make_shared<std::atomic<std::size_t>>();
  serial_executor executor_{"stint-output", /*exit_timeout=*/seconds{10}};
};

}  // namespace stint::detail
