#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdlib>
#include <string>
#include <vector>

#include <stint/health/check_result.hpp>
#include <stint/health/detail/checks/path_rates.hpp>

namespace stint::detail {

/// The bookkeeping of `check_pairs`: each round's partners, and which rank the outcomes blame.
class pair_results {
 public:
  /// Each rank's host and domain, with a line break between them.
  explicit pair_results(const std::vector<std::string>& places) {
    for (const auto& each : places) {
      const auto split = each.find('\n');
      ranks_.push_back({each.substr(0, split), each.substr(split + 1)});
    }
  }

  int rounds() const { return size() < 2 ? 0 : std::min(3, circle()); }

  /// The partner in a round-robin tournament. `size()` means none in this round.
  int partner_of(int rank, int round) const {
    const int sum = round * circle() / rounds();
    const int single = sum * (circle() + 1) / 2 % circle();  // Half the sum, around the circle.
    if (rank == circle()) return single;
    return rank == single ? circle() : (sum + circle() - rank) % circle();
  }

  /// Takes each rank's outcome: its bytes a second, or `!` and what went wrong.
  void add(int round, const std::vector<std::string>& outcomes) {
    for (int rank = 0; rank < size(); ++rank) {
      const int partner = partner_of(rank, round);
      if (partner < rank || partner >= size()) continue;
      measured_path tried{rank, partner, distance(rank, partner)};
      for (const int end : {rank, partner}) {
        const auto& text = outcomes.at(static_cast<std::size_t>(end));
        if (text.starts_with('!') && tried.failure.empty()) tried.failure = text.substr(1);
        tried.rate = std::max(tried.rate, std::strtod(text.c_str(), nullptr));
      }
      pairs_.push_back(tried);
    }
  }

  check_result verdict_on(int rank) const {
    check_result result{"pairs"};
    const path_rates rates{pairs_, /*factor=*/5};
    for (const auto& each : pairs_) {
      if (each.low != rank && each.high != rank) continue;
      const int other = each.other_end(rank);
      auto text = "with " + at(other).host + " (rank " + std::to_string(other) + ") " +
                  (each.failure.empty() ? rate_text(each.rate) : each.failure);
      if (!rates.is_bad(each)) {
        result.note(check_status::pass, text);
      } else if (rates.is_at_fault(rank) || rates.is_at_fault(other)) {
        result.note(rates.is_at_fault(rank) ? check_status::fail : check_status::pass,
                    text + (rates.is_at_fault(rank) ? "" : ", for which that rank is to blame"));
      } else {
        result.note(check_status::warn, text + ", so the link between the two is bad");
      }
    }
    if (result.detail.empty()) result.detail = "there is no other rank";
    return result;
  }

 private:
  struct place {
    std::string host;
    std::string domain;
  };

  int size() const { return static_cast<int>(ranks_.size()); }
  /// The odd number of ranks that rotate. With an even number of ranks, the last one stays fixed.
  int circle() const { return size() - 1 + size() % 2; }
  const place& at(int rank) const { return ranks_.at(static_cast<std::size_t>(rank)); }

  int distance(int a, int b) const {
    if (at(a).host == at(b).host) return 0;
    return !at(a).domain.empty() && at(a).domain == at(b).domain ? 1 : 2;
  }

  std::vector<place> ranks_;
  std::vector<measured_path> pairs_;
};

}  // namespace stint::detail
