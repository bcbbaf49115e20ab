#pragma once

#include <cstddef>
#include <cstdint>
#include <numeric>
#include <span>
#include <vector>

#include <stint/core/mesh.hpp>

namespace stint::detail {

/// Where one routing's rows lie on this rank. A *segment* is the rows that go from one rank to one
/// expert, in the order of their choices.
///
/// Outgoing rows are sorted by the expert's local index and then by its rank, so that one pass
/// packs all that one batch sends. Those for this rank's own experts come last. Incoming rows are
/// sorted by the expert and then by the rank that sends them.
class expert_rows {
 public:
  struct segment {
    std::size_t first;
    std::size_t count;
  };

  expert_rows(position place, int experts_per_rank)
      : rank_{static_cast<std::size_t>(place.index)},
        ranks_{static_cast<std::size_t>(place.count)},
        local_experts_{static_cast<std::size_t>(experts_per_rank)},
        outgoing_(ranks_ * local_experts_ + 1),
        incoming_(outgoing_.size()) {
    for (std::size_t expert = 0; expert < ranks_ * local_experts_; ++expert)
      keys_.push_back(outgoing_key(expert % local_experts_, expert / local_experts_));
  }

  /// Sorts valid choices. Sets, for each outgoing row, the index of its choice and of its token.
  void sort(std::span<const std::int32_t> choices, std::int32_t top_k,
            std::span<std::int32_t> choice_of_row, std::span<std::int32_t> token_of_row) {
    const auto key_of = [&](std::int32_t expert) {
      return keys_[static_cast<std::size_t>(expert)];
    };
    outgoing_.assign(outgoing_.size(), 0);
    for (const auto each : choices) ++outgoing_[key_of(each) + 1];
    std::partial_sum(outgoing_.begin(), outgoing_.end(), outgoing_.begin());
    next_rows_ = outgoing_;
    for (std::int32_t index = 0; const auto each : choices) {
      const auto row = next_rows_[key_of(each)]++;
      token_of_row[row] = index / top_k;
      choice_of_row[row] = index++;
    }
  }

  /// `count(expert, rank)` is the number of rows that the rank has for that local expert.
  template <class Count>
  void expect(Count count) {
    for (std::size_t key = 0; key + 1 < incoming_.size(); ++key)
      incoming_[key + 1] = incoming_[key] + count(key / ranks_, static_cast<int>(key % ranks_));
  }

  segment sent(std::size_t expert, int to) const {
    return between(outgoing_, outgoing_key(expert, static_cast<std::size_t>(to)), 1);
  }
  segment sent_to_others(std::size_t expert) const {
    return between(outgoing_, expert * (ranks_ - 1), ranks_ - 1);
  }
  segment received(std::size_t expert, int from) const {
    return between(incoming_, expert * ranks_ + static_cast<std::size_t>(from), 1);
  }
  segment received(std::size_t expert) const { return between(incoming_, expert * ranks_, ranks_); }

  std::size_t all_sent() const { return outgoing_.back(); }
  std::size_t all_sent_to_others() const { return outgoing_[local_experts_ * (ranks_ - 1)]; }
  std::size_t all_received() const { return incoming_.back(); }

 private:
  static segment between(const std::vector<std::size_t>& starts, std::size_t key,
                         std::size_t keys) {
    return {starts[key], starts[key + keys] - starts[key]};
  }

  std::size_t outgoing_key(std::size_t expert, std::size_t rank) const {
    if (rank == rank_) return local_experts_ * (ranks_ - 1) + expert;
    return expert * (ranks_ - 1) + (rank < rank_ ? rank : rank - 1);
  }

  std::size_t rank_;
  std::size_t ranks_;
  std::size_t local_experts_;
  std::vector<std::size_t> outgoing_;  ///< The first row of each segment, and then the end.
  std::vector<std::size_t> incoming_;
  std::vector<std::size_t> keys_;  ///< The outgoing segment of each of the group's experts.
  std::vector<std::size_t> next_rows_;
};

}  // namespace stint::detail
