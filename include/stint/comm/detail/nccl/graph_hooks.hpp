#pragma once

#include <algorithm>
#include <atomic>
#include <functional>
#include <list>
#include <memory>
#include <mutex>
#include <utility>

#include <stint/core/error.hpp>
#include <stint/core/registration.hpp>

namespace stint::detail {

/// The functions given to `nccl::on_release`, which destroy the user's CUDA graphs. Each is called
/// once: by `call_all`, or when its registration ends.
class graph_hooks {
 public:
  registration add(std::function<void()> hook) {
    const auto owned = std::make_shared<std::function<void()>>(std::move(hook));
    const std::scoped_lock lock{mutex_};
    hooks_.remove_if([](const auto& each) { return each.expired(); });
    hooks_.emplace_back(owned);
    ever_ = true;
    return registration{[owned] { call(*owned); }};
  }

  bool any() const {
    const std::scoped_lock lock{mutex_};
    return std::ranges::any_of(hooks_, [](const auto& each) { return !each.expired(); });
  }

  bool ever() const { return ever_; }

  void call_all() {
    std::unique_lock lock{mutex_};
    const auto due = std::exchange(hooks_, {});
    lock.unlock();
    for (const auto& each : due) {
      if (const auto hook = each.lock()) call(*hook);
    }
  }

 private:
  /// A hook's failure is ignored: if a graph is left, the abort's deadline says so.
  static void call(std::function<void()>& hook) noexcept {
    if (hook) exception_from(std::exchange(hook, nullptr));
  }

  mutable std::mutex mutex_;
  std::list<std::weak_ptr<std::function<void()>>> hooks_;
  std::atomic<bool> ever_ = false;
};

}  // namespace stint::detail
