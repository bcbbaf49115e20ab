#pragma once

#include <algorithm>
#include <array>
#include <cstddef>

#include <stint/elastic/rules.hpp>

namespace stint::detail {

/// How long a rank may keep others waiting, going by the recent steps.
class adaptive_timeout {
 public:
  void note(seconds step) { recent_[count_++ % recent_.size()] = step; }

  seconds longest() const { return std::ranges::max(recent_); }

  seconds allowance(const membership_rules& rules) const {
    if (count_ < fewest) return rules.hang_timeout;
    const auto usual = rules.hang_factor * longest();
    return std::min(rules.hang_timeout, std::max(rules.min_hang_timeout, usual));
  }

 private:
  static constexpr std::size_t fewest = 5;

  std::array<seconds, 100> recent_{};
  std::size_t count_ = 0;
};

}  // namespace stint::detail
