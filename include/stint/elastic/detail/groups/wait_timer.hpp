#pragma once

#include <algorithm>
#include <cstddef>
#include <map>
#include <mutex>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include <stint/comm/detail/call_hooks.hpp>
#include <stint/core/time.hpp>
#include <stint/device/device.hpp>

namespace stint::detail {

/// How the compute stream has spent one step.
struct stream_times {
  std::map<std::string, seconds> waits;  ///< In communication or waiting for it, by group.
  std::optional<seconds> in_passes;      ///< Of a pipeline.
  seconds idle_in_passes{};              ///< Waiting for the group that a pass runs on.

  seconds waited() const {
    seconds total{};
    for (const auto& [group, time] : waits) total += time;
    return total;
  }
};

/// Measures `stream_times`, so that a job can tell a slow rank from those that wait, and which
/// groups hold up its compute. This version, for a device without stamps, measures nothing.
template <device Device>
struct wait_timer {
  explicit wait_timer(const Device& /*where*/) {}
  static void forget() {}
  static void mark(typename Device::stream& /*on*/, time_mark /*what*/,
                   const std::string& /*group*/) {}
  static std::optional<stream_times> take(typename Device::stream& /*on*/) { return std::nullopt; }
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

  /// Called around the work that is to be timed, as it is queued. A wait within a wait belongs to
  /// the outer one, and so does a pass within a pass. Any thread may call.
  void mark(stream& on, time_mark what, const std::string& group) noexcept {
    const std::scoped_lock lock{mutex_};
    if (&on != followed_ || !is_complete_ || !is_outermost(what)) return;
    try {
      if constexpr (requires { on.is_capturing(); }) is_complete_ = !on.is_capturing();
      is_complete_ = is_complete_ && used_ < most_stamps;
      if (!is_complete_) return;
      if (used_ == points_.size()) points_.push_back({typename Device::stamp{device_}});
      auto& next = points_[used_++];
      next.what = what;
      next.group = group;
      next.stamp.record(on);
    } catch (const std::exception&) {
      is_complete_ = false;  // The commit finds what is wrong with the device.
    }
  }

  /// The times since the last call, if that named the same stream. The stream must be idle.
  std::optional<stream_times> take(stream& on) {
    const std::scoped_lock lock{mutex_};
    const bool is_same = std::exchange(followed_, &on) == &on;
    const auto used = std::exchange(used_, 0);
    open_waits_ = open_passes_ = 0;
    if (!std::exchange(is_complete_, true) || !is_same) return std::nullopt;
    return add_up(used);
  }

 private:
  static constexpr std::size_t most_stamps = 8192;

  struct point {
    typename Device::stamp stamp;
    time_mark what{};
    std::string group{};
  };

  bool is_outermost(time_mark what) {
    auto& open = what <= time_mark::wait_ends ? open_waits_ : open_passes_;
    if (what == time_mark::wait_begins || what == time_mark::pass_begins) return open++ == 0;
    return std::exchange(open, std::max(open - 1, 0)) == 1;
  }

  stream_times add_up(std::size_t used) const {
    stream_times times;
    const point* wait = nullptr;
    const point* pass = nullptr;
    for (std::size_t i = 0; i < used; ++i) {
      const auto& each = points_[i];
      if (each.what == time_mark::wait_begins) wait = &each;
      if (each.what == time_mark::pass_begins) pass = &each;
      if (each.what == time_mark::wait_ends && wait != nullptr) {
        const seconds took = each.stamp.since(wait->stamp);
        times.waits[wait->group] += took;
        if (pass != nullptr && pass->group == wait->group) times.idle_in_passes += took;
      }
      if (each.what == time_mark::pass_ends && pass != nullptr) {
        times.in_passes = times.in_passes.value_or(seconds{}) + each.stamp.since(pass->stamp);
        pass = nullptr;
      }
    }
    return times;
  }

  Device device_;
  std::mutex mutex_;
  const stream* followed_ = nullptr;
  std::vector<point> points_;
  std::size_t used_ = 0;
  int open_waits_ = 0;
  int open_passes_ = 0;
  bool is_complete_ = true;
};

}  // namespace stint::detail
