#pragma once

#include <algorithm>
#include <map>
#include <string>
#include <vector>

namespace stint::detail {

/// Who said what in a round. Equal answers and neighbouring ranks are merged, so a unanimous vote
/// has the same size for any number of ranks.
struct tally {
  /// Each answer's ranks, as the edges of rising half-open ranges: begin, end, begin, end.
  std::map<std::string, std::vector<int>> answers{};

  static tally of(int rank, const std::string& answer) { return {{{answer, {rank, rank + 1}}}}; }

  /// The two must have no rank in common.
  void merge(const tally& other) {
    for (const auto& [answer, theirs] : other.answers) {
      auto& mine = answers[answer];
      std::vector<int> edges;  // Where two ranges touch, the shared edge cancels out.
      std::ranges::set_symmetric_difference(mine, theirs, std::back_inserter(edges));
      mine = std::move(edges);
    }
  }

  std::vector<int> ranks_saying(const std::string& answer) const {
    std::vector<int> ranks;
    const auto& edges = answers.at(answer);
    for (std::size_t i = 0; i + 1 < edges.size(); i += 2) {
      for (int rank = edges[i]; rank < edges[i + 1]; ++rank) ranks.push_back(rank);
    }
    return ranks;
  }

  std::vector<std::string> distinct() const {
    std::vector<std::string> texts;
    texts.reserve(answers.size());
    for (const auto& each : answers) texts.push_back(each.first);
    return texts;
  }

  std::vector<std::string> by_rank(int size) const {
    std::vector<std::string> texts(static_cast<std::size_t>(size));
    for (const auto& each : answers) {
      for (const int rank : ranks_saying(each.first)) {
        texts.at(static_cast<std::size_t>(rank)) = each.first;
      }
    }
    return texts;
  }
};

}  // namespace stint::detail
