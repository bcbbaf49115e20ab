#pragma once

#include <atomic>
#include <chrono>
#include <cstring>
#include <exception>
#include <functional>
#include <future>
#include <memory>
#include <utility>

#include <stint/core/detail/worker.hpp>
#include <stint/device/device.hpp>

namespace stint {

/// The host as a device. Each stream is a thread, which marks and waits do not wake if it is idle.
class cpu {
 public:
  class stream;
  class event;
  class stamp;

  static cpu for_local_rank(int /*local_rank*/) { return {}; }

  static std::shared_ptr<std::byte> allocate(std::size_t bytes) {
    return detail::map_huge_pages(bytes);
  }

  static std::shared_ptr<std::byte> allocate_host(std::size_t bytes) {
    auto pages = allocate(bytes);
    detail::touch({pages.get(), bytes});
    return pages;
  }

  static registration pin(std::span<std::byte> pages) {
    detail::touch(pages);
    return {};
  }

  static void copy(void* to, const void* from, std::size_t bytes, stream& on);
};

class cpu::event {
 public:
  explicit event(const cpu& /*device*/ = {}) {}

  void record(stream& on);

  void synchronize() const {
    if (passed_.valid()) passed_.get();
  }

 private:
  friend stream;

  std::shared_future<void> passed_;  ///< Empty if it had passed, without a failure, when recorded.
};

class cpu::stream {
 public:
  explicit stream(const cpu& /*device*/ = {}) {}

  /// Queues a task. As on a GPU, a failure is sticky: every later synchronisation throws it.
  void enqueue(std::function<void()> task) {
    thread_.post([this, task = std::move(task)] {
      try {
        task();
      } catch (...) {
        if (!has_failed_.exchange(true)) failure_ = std::current_exception();
      }
    });
  }

  void wait(const event& point) {
    if (point.passed_.valid()) enqueue([point] { point.synchronize(); });
  }

  void synchronize() {
    event end;
    end.record(*this);
    end.synchronize();
  }

 private:
  friend event;
  friend stamp;

  bool is_idle() const { return thread_.backlog() == 0; }

  std::exception_ptr failure_;
  std::atomic<bool> has_failed_ = false;
  detail::worker thread_{"stint-stream", std::chrono::years{1}};  // Tasks use the caller's memory.
};

/// The time at which a stream gets to a point.
class cpu::stamp {
 public:
  explicit stamp(const cpu& /*device*/ = {}) {}

  void record(stream& on) const {
    const auto note = [time = time_] { *time = detail::clock::now(); };
    on.is_idle() ? note() : on.enqueue(note);
  }

  /// The stream must have got past both.
  seconds since(const stamp& earlier) const { return *time_ - *earlier.time_; }

 private:
  std::shared_ptr<detail::instant> time_ = std::make_shared<detail::instant>();
};

inline void cpu::event::record(stream& on) {
  if (on.is_idle() && !on.has_failed_) {
    passed_ = {};
    return;
  }
  auto reached = std::make_shared<std::promise<void>>();
  passed_ = reached->get_future();
  on.thread_.post(
      [reached, &on] { on.failure_ ? reached->set_exception(on.failure_) : reached->set_value(); });
}

inline void cpu::copy(void* to, const void* from, std::size_t bytes, stream& on) {
  if (bytes > 0) on.enqueue([=] { std::memcpy(to, from, bytes); });
}

static_assert(device<cpu>);

}  // namespace stint
