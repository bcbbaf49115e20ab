#pragma once

#include <algorithm>
#include <atomic>
#include <functional>
#include <mutex>
#include <vector>

#include <stint/comm/collectives.hpp>

namespace stint::detail {

/// What a step has asked of its communicators, as far as that bears on the numbers that it logs.
/// Any thread may call.
class step_calls {
 public:
  void note(const call& request) {
    const std::scoped_lock lock{mutex_};
    any_ = true;
    if (request.kind == call_kind::all_reduce) sums_.push_back(request.out);
  }

  void clear() {
    const std::scoped_lock lock{mutex_};
    any_ = false;
    sums_.clear();
    may_have_read_early_ = false;
  }

  /// Call if `commit` is given a loss while a call is under way, and cannot read the loss again.
  void note_loss_before_wait() {
    const std::scoped_lock lock{mutex_};
    may_have_read_early_ = std::ranges::any_of(sums_, [](const view& sum) {
      return sum.count() <= 8 && (sum.type() == dtype::f32 || sum.type() == dtype::f64);
    });
  }

  /// Whether the loss may have been computed from a sum of a few numbers before it was complete.
  bool may_have_read_early() const { return may_have_read_early_; }

  bool any() const {
    const std::scoped_lock lock{mutex_};
    return any_;
  }

  bool has_summed_into(const void* address) const {
    const std::scoped_lock lock{mutex_};
    const auto* byte = static_cast<const std::byte*>(address);
    return std::ranges::any_of(sums_, [&, before = std::less<>{}](const view& sum) {
      return !before(byte, sum.data()) && before(byte, sum.data() + sum.bytes());
    });
  }

 private:
  mutable std::mutex mutex_;
  bool any_ = false;
  std::vector<view> sums_;
  std::atomic<bool> may_have_read_early_ = false;
};

}  // namespace stint::detail
