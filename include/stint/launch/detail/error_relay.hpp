#pragma once

#include <poll.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <unistd.h>

#include <array>
#include <string>
#include <string_view>
#include <thread>
#include <utility>

#include <stint/core/detail/posix.hpp>
#include <stint/core/detail/worker.hpp>
#include <stint/core/error.hpp>

namespace stint::detail {

/// Passes a child's standard error on as it comes, and keeps its end in a file for the child's
/// dumps.
class error_relay {
 public:
  explicit error_relay(unique_fd pipe)
      : pipe_{std::move(pipe)},
        tail_{::memfd_create("stint-stderr", MFD_CLOEXEC)},
        stop_{::eventfd(0, EFD_CLOEXEC)} {
    if (!tail_ || !stop_) throw error{"cannot keep a process's standard error: " + errno_text()};
    thread_ = start_thread("stint-stderr", [this] { relay(); });
  }

  error_relay(const error_relay&) = delete;
  error_relay& operator=(const error_relay&) = delete;

  /// Passes on what the pipe still holds. A stray descendant may keep it open.
  ~error_relay() {
    ::eventfd_write(stop_.get(), 1);
    thread_.join();
  }

  int tail() const { return tail_.get(); }

 private:
  static constexpr std::size_t kept_bytes = 4096;

  void relay() {
    std::string piece(std::size_t{1} << 16U, '\0');
    for (bool is_last = false; !is_last;) {
      std::array<pollfd, 2> news{{{pipe_.get(), POLLIN, 0}, {stop_.get(), POLLIN, 0}}};
      if (::poll(news.data(), news.size(), -1) < 0) continue;
      is_last = news[1].revents != 0;
      const auto got = news[0].revents != 0 ? ::read(pipe_.get(), piece.data(), piece.size()) : 0;
      if (got <= 0) return;
      keep({piece.data(), static_cast<std::size_t>(got)});
      pass_on({piece.data(), static_cast<std::size_t>(got)});
    }
  }

  /// The text never gets shorter, so the file needs no truncating.
  void keep(std::string_view text) {
    end_.append(text);
    if (end_.size() > kept_bytes) end_.erase(0, end_.size() - kept_bytes);
    [[maybe_unused]] const auto written = ::pwrite(tail_.get(), end_.data(), end_.size(), 0);
  }

  static void pass_on(std::string_view text) {
    while (!text.empty()) {
      const auto written = ::write(STDERR_FILENO, text.data(), text.size());
      if (written <= 0) return;
      text.remove_prefix(static_cast<std::size_t>(written));
    }
  }

  unique_fd pipe_;
  unique_fd tail_;
  unique_fd stop_;
  std::string end_;
  std::thread thread_;
};

}  // namespace stint::detail
