#pragma once

#include <cstdint>
#include <optional>

#include <stint/elastic/detail/messages.hpp>

namespace stint::detail {

/// What a member remembers of votes from one generation to the next: the one that it is waiting
/// on, and the last verdict that it can vouch for.
class voter {
 public:
  void cast(std::int64_t generation, std::int64_t round, round_kind kind) {
    generation_ = generation;
    round_ = round;
    kind_ = kind;
    waiting_ = true;
  }

  bool is_waiting() const { return waiting_; }
  round_kind kind() const { return kind_; }
  const std::optional<verdict>& last_verdict() const { return last_verdict_; }

  /// Whether this is the verdict that it was waiting for.
  bool accept(const verdict& result) {
    if (!waiting_ || result.generation != generation_ || result.round != round_) return false;
    waiting_ = false;
    last_verdict_ = result;
    return true;
  }

  /// Ends the wait with what the survivors saw. Completing the job is left to its record, so those
  /// who are still here vote on that again.
  std::optional<tally> settle(const std::optional<verdict>& seen) {
    const bool decided = seen && kind_ != round_kind::finish && accept(*seen);
    waiting_ = false;
    return decided ? std::optional{seen->votes} : std::nullopt;
  }

 private:
  std::int64_t generation_ = 0;
  std::int64_t round_ = 0;
  round_kind kind_ = round_kind::exchange;
  bool waiting_ = false;
  std::optional<verdict> last_verdict_;
};

}  // namespace stint::detail
