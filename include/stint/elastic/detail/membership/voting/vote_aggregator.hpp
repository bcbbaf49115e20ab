#pragma once

#include <cstdint>
#include <optional>
#include <set>
#include <utility>

#include <stint/elastic/detail/membership/local_view.hpp>

namespace stint::detail {

/// Collects a member's own answer and its children's, one round after another.
class vote_aggregator {
 public:
  vote_aggregator() = default;

  explicit vote_aggregator(const local_view& place) : voters_{place.self.where.id} {
    for (const auto& [id, child] : place.children) voters_.insert(id);
    sum_.generation = place.generation;
  }

  std::int64_t round() const { return sum_.round; }

  /// The subtree's ballot, if `voter` was the last.
  std::optional<ballot> add(process_id voter, const ballot& vote) {
    if (vote.generation != sum_.generation || vote.round != sum_.round) return std::nullopt;
    if (!voters_.contains(voter) || !heard_.insert(voter).second) return std::nullopt;
    sum_.votes.merge(vote.votes);
    if (heard_.size() < voters_.size()) return std::nullopt;
    return ballot{sum_.generation, sum_.round, std::exchange(sum_.votes, {})};
  }

  void next_round() {
    ++sum_.round;
    heard_.clear();
  }

 private:
  std::set<process_id> voters_;
  std::set<process_id> heard_;
  ballot sum_;
};

}  // namespace stint::detail
