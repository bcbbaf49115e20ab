#pragma once

#include <chrono>
#include <cstdint>
#include <cstring>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include <stint/core/event.hpp>
#include <stint/core/state.hpp>
#include <stint/elastic/step_report.hpp>
#include <stint/elastic/step_vote.hpp>

namespace stint::detail {

/// Logs what the ledger needs to judge a step's pace: how much work the step has had, and which
/// rank has held the others up.
///
/// A vote's histogram has no names. But each rank sees in it whether it was the slowest, and says
/// so in the next vote.
class pace_metrics {
 public:
  /// `own` is this rank's bucket in the histogram of the ranks' own times, if it was timed.
  void count(const step_report& report, const state_contents& whole, const std::string& host,
             std::optional<std::uint64_t> own, step_vote& mine) {
    own_ = own;
    phase_ = report.phase;
    samples_ = samples_dealt(whole);
    if (report.work > 0)
      mine.raw().counts[work_topic] = summand_of(std::chrono::microseconds{report.work});
    if (std::exchange(was_slowest_, false)) mine.raise(std::string{slowest_flag} + host);
  }

  /// `times` is that histogram, and `rank` this rank's.
  void annotate(event& step, const step_vote& vote, const histogram& times, int rank) {
    if (phase_ != 0) step.fields["phase"] = phase_;
    if (samples_ > 0) step.fields["samples"] = samples_;
    if (const auto& work = vote.counts(work_topic); !work.empty())
      step.fields["work"] =
          std::int64_t{std::chrono::round<std::chrono::microseconds>(sum_of(work)).count()};
    const auto& flags = vote.raw().answers;
    if (const auto named = flags.lower_bound(std::string{slowest_flag});
        named != flags.end() && named->first.starts_with(slowest_flag) && !named->second.empty()) {
      step.fields["slowest_rank"] = std::int64_t{named->second.front()};
      step.fields["slowest_host"] = named->first.substr(slowest_flag.size());
    }
    was_slowest_ =
        stands_out(times) && speaks_for(times.rbegin()->second, rank, step.number("step"));
  }

  void begin_generation() { was_slowest_ = false; }

 private:
  static constexpr const char* work_topic = "stint: work";
  static constexpr std::string_view slowest_flag = "stint: slowest on ";

  /// How far the state's data cursors have moved since the last commit.
  static std::int64_t samples_dealt(const state_contents& whole) {
    std::int64_t total = 0;
    for (const auto& [name, value] : whole.small_values) {
      std::int64_t before = 0;
      if (value.order.empty() || value.committed.size() != sizeof before) continue;
      std::memcpy(&before, value.committed.data(), sizeof before);
      total += *static_cast<const std::int64_t*>(value.live) - before;
    }
    return total;
  }

  /// Whether this rank is the slowest, and 5% and a millisecond behind the fastest.
  bool stands_out(const histogram& times) const {
    if (times.empty() || own_ != times.rbegin()->first) return false;
    const auto slowest = time_of(times.rbegin()->first);
    const auto fastest = time_of(times.begin()->first);
    return slowest > 1.05 * fastest && slowest - fastest > seconds{1e-3};
  }

  /// Of many ranks that are equally slow, a random few speak, so that the vote stays small.
  static bool speaks_for(int equals, int rank, double step) {
    constexpr std::size_t speakers = 4;
    const auto lot = std::hash<std::string>{}(std::to_string(rank) + " " + std::to_string(step));
    return lot % static_cast<std::size_t>(equals) < speakers;
  }

  std::optional<std::uint64_t> own_;
  std::int64_t phase_ = 0;
  std::int64_t samples_ = 0;
  bool was_slowest_ = false;
};

}  // namespace stint::detail
