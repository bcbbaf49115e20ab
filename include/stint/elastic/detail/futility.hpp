#pragma once

#include <algorithm>
#include <string>
#include <utility>

#include <stint/core/error.hpp>
#include <stint/elastic/detail/roster.hpp>

namespace stint::detail {

/// Stops a process that regroups with the same members again and again without making a step.
class futility_guard {
 public:
  void note(const std::string& cause) {
    if (first_cause_.empty()) first_cause_ = cause;
  }

  void progress() {
    attempts_ = 0;
    first_cause_.clear();
  }

  void begin(const roster& members) {
    const bool anybody_is_new = std::ranges::any_of(
        members.members, [&](const seat& each) { return each.since > previous_.generation; });
    if (anybody_is_new || members.size() != previous_.size()) progress();
    previous_ = members;
    if (++attempts_ <= most_attempts) return;
    throw error{std::to_string(most_attempts) + " generations in a row made no step: " +
                (first_cause_.empty() ? "the loop ended without calling finish" : first_cause_)};
  }

 private:
  static constexpr int most_attempts = 10;

  roster previous_;
  int attempts_ = 0;
  std::string first_cause_;
};

}  // namespace stint::detail
