#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <utility>

#include <stint/elastic/rules.hpp>

namespace stint::detail {

/// Tells `protocol` whether its own training thread hangs. After a stall the thread is suspect, and
/// keeps its process out of the next generation, until it joins or is marked responsive.
class thread_check {
 public:
  explicit thread_check(const membership_rules& rules)
      : grace_{std::min(rules.heartbeat_timeout, rules.hang_timeout)},
        hang_timeout_{rules.hang_timeout} {}

  bool is_suspect() const { return eviction_due_.has_value(); }
  bool is_hung(instant now) const { return eviction_due_ && now >= *eviction_due_; }

  /// Catches a thread that hangs in a generation that has ended, where no watchdog times it.
  bool is_late_to_join(instant now) const {
    return join_due_ && now >= std::max(*join_due_, section_end_);
  }

  instant next_tick(instant now) const {
    const auto section_end = section_end_ > now ? section_end_ : instant::max();
    return std::min(section_end, eviction_due_.value_or(instant::max()));
  }

  void on_stall(std::int64_t generation, instant now) {
    if (joining_ || responsive_in_ >= generation) return;
    suspect_in_ = generation;
    eviction_due_ = deadline_after(grace_, now);
  }

  void on_view(instant now) {
    if (!joining_ && !join_due_) join_due_ = deadline_after(hang_timeout_, now);
  }

  // The next two return whether they have cleared a suspicion.
  bool mark_responsive(std::int64_t generation) {
    responsive_in_ = std::max(responsive_in_, generation);
    return responsive_in_ >= suspect_in_ && std::exchange(eviction_due_, std::nullopt);
  }

  bool set_joining(bool joining) {
    joining_ = joining;
    if (joining) join_due_.reset();
    return joining && std::exchange(eviction_due_, std::nullopt);
  }

  void set_section_deadline(instant end) { section_end_ = end; }
  bool is_in_section(instant now) const { return now < section_end_; }

 private:
  seconds grace_;  ///< How long a thread may stay suspect before it counts as hung.
  seconds hang_timeout_;
  std::optional<instant> eviction_due_;
  std::optional<instant> join_due_;
  instant section_end_;
  std::int64_t suspect_in_ = 0;
  std::int64_t responsive_in_ = 0;
  bool joining_ = false;
};

}  // namespace stint::detail
