#pragma once

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <functional>
#include <mutex>
#include <span>
#include <thread>
#include <vector>

#include <stint/comm/collectives.hpp>
#include <stint/device/cpu.hpp>

namespace stint::detail {

/// What a step has asked of its communicators, as far as that bears on its state and on the numbers
/// that it logs. Any thread may call.
class step_calls {
 public:
  using bytes = std::span<const std::byte>;

  /// While this is set, an all-reduce on the CPU ends before its call returns.
  std::atomic<bool> awaits_sums = false;

  /// `rank` is the caller's in that communicator.
  void note(const operation& request, int rank) {
    const std::scoped_lock lock{mutex_};
    calls_.push_back(static_cast<const call&>(request));
    if (request.kind == call_kind::broadcast && request.from == rank) calls_.back().out = {};
    if (request.kind != call_kind::send_receive) return;
    for (const auto& each : request.receives) calls_.push_back({request.kind, {}, each.data});
  }

  void clear() {
    const std::scoped_lock lock{mutex_};
    calls_.clear();
  }

  bool any() const {
    return any_of([](const call&) { return true; });
  }
  bool has_summed() const { return any_of(is_sum); }

  /// Call around each collective. The wait is bounded, since earlier work on the stream may itself
  /// wait for what the caller does next.
  void await_last(cpu::stream& on, bool begins) const {
    if (begins || !awaits_sums) return;
    if (const std::scoped_lock lock{mutex_}; calls_.empty() || !is_sum(calls_.back())) return;
    cpu::event end;
    end.record(on);
    for (const auto deadline = deadline_after(seconds{2});
         !end.passed() && clock::now() < deadline;)
      std::this_thread::sleep_for(seconds{1e-4});
  }

  bool has_summed_into(const void* address) const {
    const bytes first{static_cast<const std::byte*>(address), address != nullptr ? 1U : 0U};
    return any_of([&](const call& each) { return is_sum(each) && overlap(each.out, first) > 0; });
  }

  /// An all-gather in place leaves this rank's own slice alone.
  bool has_written(bytes memory) const {
    return any_of([&](const call& each) {
      const bool keeps_input = each.kind == call_kind::all_gather;
      return overlap(each.out, memory) > (keeps_input ? overlap(each.in, memory) : 0);
    });
  }

 private:
  static bool is_sum(const call& request) { return request.kind == call_kind::all_reduce; }

  /// The number of bytes that both have.
  static std::size_t overlap(const_view a, bytes b) {
    const std::less<> before;
    const auto* begin = std::max(a.data(), b.data(), before);
    const auto* end = std::min(a.data() + a.bytes(), b.data() + b.size(), before);
    return before(begin, end) ? static_cast<std::size_t>(end - begin) : 0;
  }

  bool any_of(const std::function<bool(const call&)>& holds) const {
    const std::scoped_lock lock{mutex_};
    return std::ranges::any_of(calls_, std::cref(holds));
  }

  mutable std::mutex mutex_;
  std::vector<call> calls_;
};

}  // namespace stint::detail
