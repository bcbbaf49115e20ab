#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include <stint/core/detail/state_watches.hpp>
#include <stint/core/state.hpp>

namespace stint::detail {

/// A sampler's position in its order of samples. A `state` refers to the count by its address, so
/// the count is on the heap and follows the cursor through moves. A copy counts on its own.
class data_cursor {
 public:
  data_cursor() = default;
  data_cursor(const data_cursor& other)
      : count_{std::make_shared<std::int64_t>(other.count())}, skipped_{other.skipped_} {}
  data_cursor(data_cursor&&) = default;

  /// A cursor that is in a state stays there, and takes the other's count.
  data_cursor& operator=(data_cursor other) noexcept {
    if (!count_ || (other.is_in_state() && !is_in_state())) {
      count_ = std::move(other.count_);
    } else {
      *count_ = other.count();
    }
    if (other.skipped_) skipped_ = std::move(other.skipped_);
    return *this;
  }

  void add_to(state& whole, const std::string& name, fingerprint order) {
    whole.add_small(name, *count_);
    auto& contents = state_access::of(whole);
    auto& value = contents.small_values.at(name);
    value.order = std::move(order);
    value.owner = count_;
    skipped_ = contents.skipped_samples;
  }

  std::int64_t count() const { return *count_; }

  void advance(std::int64_t consumed) {
    *count_ = position_after(consumed);
    if (is_in_state()) return;
    auto& thread = unsaved_cursors::of_this_thread();
    if (std::exchange(advanced_at_, thread.commits) == thread.commits - 1) {
      thread.last_seen = thread.commits;
    }
  }

  /// The position that many samples from here, past the ranges that rollbacks have skipped.
  std::int64_t position_after(std::int64_t consumed) const {
    auto result = count() + consumed;
    if (!skipped_) return result;
    for (const auto& [begin, end] : *skipped_) {
      if (end > count() && begin <= result) result += end - std::max(begin, count());
    }
    return result;
  }

 private:
  bool is_in_state() const { return count_.use_count() > 1; }

  std::shared_ptr<std::int64_t> count_ = std::make_shared<std::int64_t>();
  std::shared_ptr<const std::vector<flat_range>> skipped_;
  std::int64_t advanced_at_ = -2;  ///< The thread's commits when it last advanced.
};

}  // namespace stint::detail
