#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include <stint/core/error.hpp>
#include <stint/core/time.hpp>
#include <stint/elastic/detail/membership/messages.hpp>

namespace stint::detail {

/// Ends a job that regroups again and again without getting any further. The job reports each new
/// generation, step and fault, and `begin` throws `no_progress` once a limit is passed.
class restart_limit {
 public:
  /// Records why a generation failed. The error gives the first cause since the last new step.
  void note(const std::string& cause) {
    if (first_cause_.empty()) first_cause_ = cause;
  }

  /// Records a committed step. A step that was made before resets only the larger limit.
  void progress(std::int64_t step) {
    without_step_ = 0;
    exempt_since_.reset();
    if (step <= furthest_step_) return;
    furthest_step_ = step;
    attempts_ = 0;
    first_cause_.clear();
  }

  /// Stops the generations so far from counting, while the job waits for an outside fault to pass.
  /// Returns how long it has so waited without a step. After `limit`, does and returns nothing.
  std::optional<seconds> exempt(seconds limit, instant now = clock::now()) {
    if (!exempt_since_) exempt_since_ = now;
    if (now - *exempt_since_ >= limit) return std::nullopt;
    attempts_ = without_step_ = 0;
    return now - *exempt_since_;
  }

  /// The generations since this process last made a step, the present one included.
  int generations_without_step() const { return without_step_; }

  /// After an operator's rollback, the steps that are made again count as new.
  void rewind() { furthest_step_ = 0; }

  void begin(const membership_view& view) {
    if (view.last_arrival > last_generation_ || view.size != last_size_) attempts_ = 0;
    last_generation_ = view.generation;
    last_size_ = view.size;
    if (++attempts_ > max_attempts) give_up(max_attempts);
    if (++without_step_ > max_without_step) give_up(max_without_step);
  }

 private:
  static constexpr int max_attempts = 10;       ///< With the same members, and without a new step.
  static constexpr int max_without_step = 100;  ///< With any members, and without any step.

  [[noreturn]] void give_up(int attempts) const {
    throw no_progress{
        std::to_string(attempts) + " generations in a row made no new step: " +
        (first_cause_.empty() ? "the loop ended without calling finish" : first_cause_)};
  }

  std::int64_t furthest_step_ = 0;
  std::int64_t last_generation_ = 0;
  int last_size_ = 0;
  int attempts_ = 0;
  int without_step_ = 0;
  std::optional<instant> exempt_since_;
  std::string first_cause_;
};

}  // namespace stint::detail
