#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <iterator>
#include <map>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include <stint/core/detail/histogram.hpp>
#include <stint/core/detail/range_set.hpp>

namespace stint::detail {

/// What some ranks have said in one round of the control tree. Equal answers and neighbouring ranks
/// are merged on the way up, so a unanimous round has the same size for any number of ranks.
struct vote_set {
  /// The most bytes that the votes of one round may come to.
  static constexpr std::size_t max_bytes = std::size_t{256} << 20U;
  static constexpr std::size_t max_samples = 64;

  /// Each answer's ranks, as the edges of a `range_set`. A rank may give several answers, or none.
  std::map<std::string, std::vector<int>> answers{};
  /// The sum of a number from each rank, modulo 2^64.
  std::uint64_t checksum = 0;
  /// Some rank could not hand its state over after this round, so no newcomer may be let in.
  bool busy = false;
  /// Some rank wants the generation to end in order after this round.
  bool ends_generation = false;
  histograms counts{};  ///< Empty in a verdict that a regrouping has had to settle.
  int spares = 0;
  std::vector<std::string> spare_hosts{};  ///< Up to two that have a spare.
  /// What the ranks take the round to be about, each with the lowest rank that does.
  std::map<std::string, int> tags{};
  /// Values that are meant for one rank each, by receiver and then by sender. A verdict takes them
  /// only towards their receivers, and has none if a regrouping has had to settle it.
  std::map<int, std::map<int, std::string>> parts{};
  /// Histograms of which only the `max_samples` with the lowest keys are kept. Each of those is
  /// complete, so hashes as keys draw a random sample. Empty whenever `counts` is.
  std::map<std::uint64_t, histogram> samples{};
  /// If votes have been dropped for being above `max_bytes`, how large they were.
  std::uint64_t dropped_bytes = 0;

  static vote_set of(int rank, std::string answer) {
    vote_set one;
    one.answers[std::move(answer)] = {rank, rank + 1};
    return one;
  }

  /// The two must have no rank in common.
  void merge(const vote_set& other) {
    checksum += other.checksum;
    busy = busy || other.busy;
    ends_generation = ends_generation || other.ends_generation;
    dropped_bytes += other.dropped_bytes;
    for (const auto& [topic, values] : other.counts) add_to(counts[topic], values);
    for (const auto& [key, values] : other.samples) add_to(samples[key], values);
    while (samples.size() > max_samples) samples.erase(std::prev(samples.end()));
    for (const auto& [answer, theirs] : other.answers) {
      auto& mine = answers[answer];
      mine = range_set::merged(mine, theirs);
    }
    for (const auto& [tag, rank] : other.tags) {
      auto& lowest = tags.try_emplace(tag, rank).first->second;
      lowest = std::min(lowest, rank);
    }
    for (const auto& [receiver, values] : other.parts) {
      parts[receiver].insert(values.begin(), values.end());
    }
  }

  /// What these ranks are sent of a verdict: all of it but the parts for other ranks.
  vote_set cut_to(std::span<const int> ranks) const {
    vote_set cut{answers,     checksum, busy, ends_generation, counts,       spares,
                 spare_hosts, tags,     {},   samples,         dropped_bytes};
    if (parts.empty()) return cut;
    for (const int rank : ranks) {
      if (const auto found = parts.find(rank); found != parts.end()) cut.parts.insert(*found);
    }
    return cut;
  }

  vote_set cut_to(int rank) const { return cut_to({&rank, 1}); }

  /// About its size in a message, and no less but for a constant.
  std::size_t bytes() const {
    constexpr std::size_t per_entry = 12;
    std::size_t total = 0;
    for (const auto& [answer, edges] : answers)
      total += per_entry + answer.size() + edges.size() * sizeof(int);
    for (const auto& [topic, values] : counts)
      total += per_entry * (1 + values.size()) + topic.size();
    for (const auto& [key, values] : samples) total += per_entry * (1 + values.size());
    for (const auto& [tag, rank] : tags) total += per_entry + tag.size();
    for (const auto& [receiver, values] : parts) {
      total += per_entry;
      for (const auto& [sender, value] : values) total += per_entry + value.size();
    }
    return total;
  }

  /// Call it before a merged set is passed on. No link would carry more.
  void drop_if_too_large() {
    const auto size = bytes();
    if (size > max_bytes) *this = {.tags = std::move(tags), .dropped_bytes = dropped_bytes + size};
  }

  void count_spare(const std::string& host) {
    ++spares;
    if (spare_hosts.empty() || (spare_hosts.size() == 1 && spare_hosts[0] != host)) {
      spare_hosts.push_back(host);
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
};

}  // namespace stint::detail
