#pragma once

#include <functional>
#include <memory>

#include <stint/core/config.hpp>
#include <stint/core/time.hpp>
#include <stint/device/detail/stream_queue.hpp>
#include <stint/device/device.hpp>

namespace stint {
namespace detail {
class call_queue;
}

/// The host as a `device`, for training and testing without a GPU. Each stream is a thread.
/// Recording an event on an idle stream, or waiting for one that has passed, does not wake the
/// thread.
class cpu {
 public:
  class stream;
  class event;
  class stamp;

  static cpu for_local_rank(int /*local_rank*/) { return {}; }

  STINT_INLINE static std::shared_ptr<std::byte> allocate(std::size_t bytes);
  STINT_INLINE static std::shared_ptr<std::byte> allocate_host(std::size_t bytes);
  STINT_INLINE static registration pin(std::span<std::byte> pages);
  STINT_INLINE static void copy(void* to, const void* from, std::size_t bytes, stream& on);
};

class cpu::event {
 public:
  explicit event(const cpu& /*device*/ = {}) {}

  STINT_INLINE void record(stream& on);
  STINT_INLINE void synchronize() const;
  bool passed() const { return !queue_ || queue_->has_passed(position_); }

 private:
  friend stream;

  std::shared_ptr<detail::stream_queue> queue_;  ///< Null until it is recorded.
  detail::stream_queue::position position_ = 0;
};

class cpu::stream {
 public:
  STINT_INLINE explicit stream(const cpu& device = {});
  stream(const stream&) = delete;
  stream& operator=(const stream&) = delete;
  STINT_INLINE ~stream();

  /// Queues a task. As on a GPU, a failure is sticky: every later synchronisation throws it.
  STINT_INLINE void enqueue(std::function<void()> task);
  STINT_INLINE void wait(const event& point);
  STINT_INLINE void synchronize();

 private:
  friend event;
  friend stamp;
  friend detail::call_queue;

  std::shared_ptr<detail::stream_queue> queue_;
};

/// The time at which a stream gets to a point.
class cpu::stamp {
 public:
  explicit stamp(const cpu& /*device*/ = {}) {}

  STINT_INLINE void record(stream& on) const;

  /// The stream must have got past both.
  seconds since(const stamp& earlier) const { return *time_ - *earlier.time_; }

 private:
  std::shared_ptr<detail::instant> time_ = std::make_shared<detail::instant>();
};

static_assert(device<cpu>);

}  // namespace stint

#ifndef STINT_SEPARATE_COMPILATION
#include <stint/device/cpu.ipp>
#endif
