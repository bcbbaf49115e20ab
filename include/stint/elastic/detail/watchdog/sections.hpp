#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <mutex>
#include <optional>
#include <string>
#include <utility>

#include <stint/core/time.hpp>

namespace stint::detail {

/// The long sections that this process has declared and not yet ended. Any thread may call.
class sections {
 public:
  using handle = std::multimap<instant, std::string>::iterator;

  /// `on_change` gets the latest of their limits.
  explicit sections(std::function<void(instant)> on_change) : on_change_{std::move(on_change)} {}

  handle begin(const std::string& name, seconds limit) {
    const std::scoped_lock lock{mutex_};
    const auto entry = open_.emplace(deadline_after(limit), name);
    on_change_(open_.rbegin()->first);
    return entry;
  }

  void end(handle entry) {
    const std::scoped_lock lock{mutex_};
    open_.erase(entry);
    on_change_(open_.empty() ? instant{} : open_.rbegin()->first);
  }

  /// For one of the user's. Only the outermost counts, and none that has a commit within it.
  std::function<void()> start_timing(const std::string& name) {
    const std::scoped_lock lock{mutex_};
    if (std::exchange(is_timing_, true)) return [] {};
    return [this, name, begun = clock::now(), lap = lap_] {
      const std::scoped_lock ended{mutex_};
      if (lap != lap_) return;
      is_timing_ = false;
      times_[name] += elapsed_since(begun);
    };
  }

  /// At a commit.
  std::map<std::string, seconds> take_times() {
    const std::scoped_lock lock{mutex_};
    ++lap_;
    is_timing_ = false;
    return std::exchange(times_, {});
  }

  std::optional<std::string> longest() {
    const std::scoped_lock lock{mutex_};
    return open_.empty() ? std::nullopt : std::optional{open_.rbegin()->second};
  }

  std::optional<std::string> overrun() {
    const std::scoped_lock lock{mutex_};
    if (open_.empty() || open_.begin()->first > clock::now()) return std::nullopt;
    return open_.begin()->second;
  }

 private:
  std::function<void(instant)> on_change_;
  std::mutex mutex_;
  std::multimap<instant, std::string> open_;
  std::map<std::string, seconds> times_;
  std::uint64_t lap_ = 0;
  bool is_timing_ = false;
};

}  // namespace stint::detail
