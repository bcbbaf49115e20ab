#pragma once

#include <poll.h>
#include <sys/eventfd.h>
#include <sys/ioctl.h>
#include <sys/stat.h>
#include <termios.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <cstdlib>
#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <thread>
#include <utility>

#include <stint/core/detail/serial_executor.hpp>
#include <stint/core/detail/subprocess.hpp>
#include <stint/core/error.hpp>

// Carries what the launcher's processes print to the launcher's own standard output and error.
namespace stint::detail {

/// The launcher's end and the child's end of the child's standard output. A terminal gets a
/// pseudo-terminal, so that the child still flushes each line. A file, which neither blocks nor
/// breaks, gets nothing: the child inherits it.
inline std::array<unique_fd, 2> make_stdout_channel() {
  struct stat status{};
  ::fstat(STDOUT_FILENO, &status);
  if (S_ISFIFO(status.st_mode) || S_ISSOCK(status.st_mode)) return make_pipe();
  termios modes{};
  if (::tcgetattr(STDOUT_FILENO, &modes) != 0) return {};
  constexpr int flags = O_RDWR | O_NOCTTY | O_CLOEXEC;
  unique_fd ours{::posix_openpt(flags)};
  ::unlockpt(ours.get());
  unique_fd theirs{::ioctl(ours.get(), TIOCGPTPEER, flags)};
  ::cfmakeraw(&modes);
  ::tcsetattr(theirs.get(), TCSANOW, &modes);
  if (winsize size{}; ::ioctl(STDOUT_FILENO, TIOCGWINSZ, &size) == 0) {
    ::ioctl(theirs.get(), TIOCSWINSZ, &size);
  }
  return {std::move(ours), std::move(theirs)};
}

/// Reads what a child prints, on a thread of its own, and hands each piece to `sink`.
class output_relay {
 public:
  output_relay(unique_fd pipe, std::function<void(std::string)> sink)
      : pipe_{std::move(pipe)}, sink_{std::move(sink)} {
    if (!stop_) throw error{"cannot pass on a process's output: " + errno_text()};
    thread_ = start_thread("stint-relay", [this] { relay(); });
  }

  /// Passes on what the pipe still holds. A stray descendant may keep it open.
  ~output_relay() {
    ::eventfd_write(stop_.get(), 1);
    thread_.join();
  }

 private:
  void relay() {
    std::string piece(std::size_t{1} << 16U, '\0');
    // Once it is told to stop, it reads no more than a pipe or a terminal can hold.
    for (int last_reads = 32; last_reads > 0;) {
      std::array<pollfd, 2> events{{{pipe_.get(), POLLIN, 0}, {stop_.get(), POLLIN, 0}}};
      if (::poll(events.data(), events.size(), -1) < 0) continue;
      if (events[1].revents != 0) --last_reads;
      const auto got = events[0].revents != 0 ? ::read(pipe_.get(), piece.data(), piece.size()) : 0;
      if (got <= 0) return;
      sink_(piece.substr(0, static_cast<std::size_t>(got)));
    }
  }

  unique_fd pipe_;
  std::function<void(std::string)> sink_;
  unique_fd stop_{::eventfd(0, EFD_CLOEXEC)};
  std::thread thread_;
};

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
