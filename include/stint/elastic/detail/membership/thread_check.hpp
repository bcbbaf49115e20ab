#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <utility>

#include <stint/elastic/rules.hpp>

namespace stint::detail {

/// What the protocol knows of its own training thread. After a stall the thread is *suspect* until
/// it comes back or is vouched for, and its process does not answer for it.
class thread_check {
 public:
  explicit thread_check(const membership_rules& rules)
      : grace_{std::min(rules.heartbeat_timeout, rules.hang_timeout)},
        hang_timeout_{rules.hang_timeout} {}

  bool is_suspect() const { return eviction_due_.has_value(); }
  bool hangs(instant now) const { return eviction_due_ && now >= *eviction_due_; }

  /// A thread can also hang in a generation that has ended, where nothing counts its progress.
  bool is_late_to_join(instant now) const {
    return join_due_ && now >= std::max(*join_due_, excused_until_);
  }

  instant next_tick(instant now) const {
    const auto lapse = excused_until_ > now ? excused_until_ : instant::max();
    return std::min(lapse, eviction_due_.value_or(instant::max()));
  }

  void on_stall(std::int64_t generation, instant now) {
    if (joining_ || vouched_for_ >= generation) return;
    suspect_in_ = generation;
    eviction_due_ = deadline_after(grace_, now);
  }

  void on_seated(instant now) {
    if (!joining_ && !join_due_) join_due_ = deadline_after(hang_timeout_, now);
  }

  // These two tell whether they have ended a suspicion.

  bool mark_responsive(std::int64_t generation) {
    vouched_for_ = std::max(vouched_for_, generation);
    return vouched_for_ >= suspect_in_ && std::exchange(eviction_due_, std::nullopt);
  }

  bool set_joining(bool joining) {
    joining_ = joining;
    if (joining) join_due_.reset();
    return joining && std::exchange(eviction_due_, std::nullopt);
  }

  void set_section_deadline(instant end) { excused_until_ = end; }
  bool is_in_section(instant now) const { return now < excused_until_; }

 private:
  seconds grace_;
  seconds hang_timeout_;
  std::optional<instant> eviction_due_;
  std::optional<instant> join_due_;
  instant excused_until_;
  std::int64_t suspect_in_ = 0;
  std::int64_t vouched_for_ = 0;
  bool joining_ = false;
};

}  // namespace stint::detail
