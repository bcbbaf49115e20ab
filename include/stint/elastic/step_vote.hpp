#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <utility>

#include <stint/elastic/detail/membership/voting/vote_set.hpp>

namespace stint {

/// What components add to the vote that every commit holds anyway, so that it costs no further
/// round. Before the vote it has one rank's part, and afterwards the parts of all.
class step_vote {
 public:
  // The flags that the job acts on.
  static constexpr const char* skip = "skip";  ///< The step counts, but no rank updates.
  static constexpr const char* save = "save";  ///< Saves the step, unless a save is under way.
  static constexpr const char* stop = "stop";  ///< The loop ends after this step, which is saved.

  explicit step_vote(int rank = 0, detail::vote_set votes = {})
      : rank_{rank}, votes_{std::move(votes)} {}

  /// A flag holds for all ranks if any raises it, even if a fault interrupts the vote.
  void raise(const std::string& flag, bool condition = true) {
    if (condition) votes_.answers[flag] = {rank_, rank_ + 1};
  }

  bool is_raised(const std::string& flag) const { return votes_.answers.contains(flag); }

  /// Adds this rank's value to a histogram. Round it, since each distinct value is sent.
  void count(const std::string& topic, std::uint64_t value) { votes_.counts[topic][value] = 1; }

  /// How many ranks gave each value. Empty if a fault has interrupted the vote.
  const std::map<std::uint64_t, int>& counts(const std::string& topic) const {
    static const detail::histogram none;
    const auto found = votes_.counts.find(topic);
    return found != votes_.counts.end() ? found->second : none;
  }

  /// For the library's own use.
  detail::vote_set& raw() { return votes_; }
  const detail::vote_set& raw() const { return votes_; }

 private:
  int rank_;
  detail::vote_set votes_;
};

}  // namespace stint
