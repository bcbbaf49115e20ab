#pragma once

#include <cstdint>
#include <string>
#include <utility>

#include <stint/core/error.hpp>
#include <stint/elastic/detail/messages.hpp>

namespace stint::detail {

/// Ends a job that regroups again and again without getting any further.
class futility_guard {
 public:
  void note(const std::string& cause) {
    if (first_cause_.empty()) first_cause_ = cause;
  }

  /// A step that was made before counts only if the members have changed, as after a lost host.
  void progress(std::int64_t step) {
    attempts_with_anybody_ = 0;
    if (step <= furthest_step_) return;
    furthest_step_ = step;
    attempts_ = 0;
    first_cause_.clear();
  }

  /// After an operator's rollback, the steps that are made again count as new.
  void rewind() { furthest_step_ = 0; }

  void begin(const charter& members) {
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
  std::string first_cause_;
};

}  // namespace stint::detail
