#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <utility>

#include <stint/core/error.hpp>
#include <stint/core/time.hpp>
#include <stint/elastic/detail/membership/messages.hpp>

namespace stint::detail {

/// Ends a job that regroups again and again without getting any further.
class restart_limit {
 public:
  void note(const std::string& cause) {
    if (first_cause_.empty()) first_cause_ = cause;
  }

  /// A step that was made before counts only if the members have changed, as after a lost host.
  void progress(std::int64_t step) {
    attempts_with_anybody_ = 0;
    excused_since_.reset();
    if (step <= furthest_step_) return;
    furthest_step_ = step;
    attempts_ = 0;
    first_cause_.clear();
  }

  /// Does not count the generations so far, unless they have been excused for longer than `limit`
  /// without a step. Gives how long that has been, and nothing if they do count.
  std::optional<seconds> excuse(seconds limit, instant now = clock::now()) {
    if (!excused_since_) excused_since_ = now;
    if (now - *excused_since_ >= limit) return std::nullopt;
    attempts_ = attempts_with_anybody_ = 0;
    return now - *excused_since_;
  }

  /// The generations since this process last made a step, the present one included.
  int generations_without_step() const { return attempts_with_anybody_; }

  /// After an operator's rollback, the steps that are made again count as new.
  void rewind() { furthest_step_ = 0; }

  void begin(const membership_view& members) {
    if (members.last_arrival > last_generation_ || members.size != last_size_) attempts_ = 0;
    last_generation_ = members.generation;
    last_size_ = members.size;
    if (++attempts_ > most_attempts) give_up(most_attempts);
    if (++attempts_with_anybody_ > most_attempts_with_anybody) give_up(most_attempts_with_anybody);
  }

 private:
  static constexpr int most_attempts = 10;
  static constexpr int most_attempts_with_anybody = 100;

  [[noreturn]] void give_up(int attempts) const {
    throw no_progress{
        std::to_string(attempts) + " generations in a row made no new step: " +
        (first_cause_.empty() ? "the loop ended without calling finish" : first_cause_)};
  }

  std::int64_t furthest_step_ = 0;
  std::int64_t last_generation_ = 0;
  int last_size_ = 0;
  int attempts_ = 0;
  int attempts_with_anybody_ = 0;
  std::optional<instant> excused_since_;
  std::string first_cause_;
};

}  // namespace stint::detail
