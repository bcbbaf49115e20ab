#pragma once

#include <cstddef>
#include <mutex>
#include <optional>
#include <utility>
#include <vector>

#include <stint/core/time.hpp>
#include <stint/device/device.hpp>

namespace stint::detail {

/// Measures how long the compute stream spends in communication or waiting for it, so that a job
/// can tell a slow rank from those that wait. This version, for a device without stamps, measures
/// nothing.
template <device Device>
struct wait_timer {
  explicit wait_timer(const Device& /*where*/) {}
  static void forget() {}
  static void mark(typename Device::stream& /*on*/, bool /*begins*/) {}
  static std::optional<seconds> take(typename Device::stream& /*on*/) { return std::nullopt; }
};

template <device Device>
  requires requires { typename Device::stamp; }
class wait_timer<Device> {
  using stream = typename Device::stream;

 public:
  explicit wait_timer(const Device& where) : device_{where} {}

  void forget() {
    const std::scoped_lock lock{mutex_};
    followed_ = nullptr;
  }

  /// Called before and after communication is queued on a stream. Any thread may call.
  void mark(stream& on, bool begins) noexcept {
    const std::scoped_lock lock{mutex_};
    if (&on != followed_ || !is_complete_ || begins != (used_ % 2 == 0)) return;
    try {
      if constexpr (requires { on.is_capturing(); }) is_complete_ = !on.is_capturing();
      is_complete_ = is_complete_ && used_ < most_stamps;
      if (!is_complete_) return;
      if (used_ == stamps_.size()) stamps_.emplace_back(device_);
      stamps_[used_++].record(on);
    } catch (const std::exception&) {
      is_complete_ = false;  // The commit finds what is wrong with the device.
    }
  }

  /// The time since the last call, if that named the same stream. The stream must be idle.
  std::optional<seconds> take(stream& on) {
    const std::scoped_lock lock{mutex_};
    const bool is_same = std::exchange(followed_, &on) == &on;
    const auto used = std::exchange(used_, 0);
    if (!std::exchange(is_complete_, true) || !is_same) return std::nullopt;
    seconds total{};
    for (std::size_t i = 1; i < used; i += 2) total += stamps_[i].since(stamps_[i - 1]);
    return total;
  }

 private:
  static constexpr std::size_t most_stamps = 8192;

  Device device_;
  std::mutex mutex_;
  const stream* followed_ = nullptr;
  std::vector<typename Device::stamp> stamps_;
  std::size_t used_ = 0;
  bool is_complete_ = true;
};

}  // namespace stint::detail
