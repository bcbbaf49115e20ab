#pragma once

#include <optional>
#include <set>
#include <utility>
#include <vector>

#include <stint/core/time.hpp>
#include <stint/elastic/detail/messages.hpp>

namespace stint::detail {

/// Collects a member's own answer and its children's, one round after another.
class ballot_box {
 public:
  ballot_box(const roster& all, int rank, int fan_out) : generation_{all.generation}, rank_{rank} {
    voters_ = {rank};
    for (const int child : tree_place{all, rank, fan_out}.children()) {
      voters_.insert(child);
      if (!tree_place{all, child, fan_out}.is_leaf()) inner_children_.insert(child);
    }
    missing_ = voters_;
  }

  std::int64_t round() const { return round_; }

  /// The subtree's ballot, if `voter` was the last.
  std::optional<ballot> add(int voter, const ballot& vote, instant now) {
    if (vote.generation != generation_ || vote.round != round_) return std::nullopt;
    if (missing_.size() == voters_.size()) opened_ = now;
    if (missing_.erase(voter) == 0) return std::nullopt;
    votes_.merge(vote.votes);
    if (!missing_.empty()) return std::nullopt;
    return ballot{generation_, round_, std::exchange(votes_, {})};
  }

  void next_round() {
    ++round_;
    missing_ = voters_;
  }

  /// A rank that has kept the round open for too long. A child with children of its own gets
  /// twice the time, in which it can name one of them instead.
  std::optional<int> overdue(instant now, seconds timeout) const {
    if (missing_.size() == voters_.size() || now - opened_ <= timeout) return std::nullopt;
    if (missing_.contains(rank_)) return rank_;
    for (const int voter : missing_) {
      if (!inner_children_.contains(voter) || now - opened_ > 2 * timeout) return voter;
    }
    return std::nullopt;
  }

 private:
  std::int64_t generation_;
  int rank_;
  std::set<int> voters_;
  std::set<int> inner_children_;
  std::int64_t round_ = 0;
  std::set<int> missing_;
  tally votes_;
  instant opened_;
};

}  // namespace stint::detail
