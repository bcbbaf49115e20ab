#pragma once

#include <algorithm>
#include <cmath>
#include <string>
#include <string_view>

#include <stint/core/event.hpp>
#include <stint/elastic/detail/groups/wait_timer.hpp>
#include <stint/elastic/step_vote.hpp>

namespace stint::detail {

inline double to_millionths(double value) { return std::round(value * 1e6) / 1e6; }

/// Takes the ranks' `stream_times` through a step's vote, and into its event: the mean rank's waits
/// for each group, and the pipeline's bubble.
class stream_metrics {
 public:
  static void count(const stream_times& times, step_vote& mine) {
    auto& counts = mine.raw().counts;
    mine.count(timed_topic, 0);
    for (const auto& [group, time] : times.waits)
      counts[std::string{exposed_topic} + group] = summand_of(time);
    if (!times.in_passes) return;
    mine.count(pass_topic, bucket_of(*times.in_passes));
    counts[busy_topic] = summand_of(*times.in_passes - times.idle_in_passes);
  }

  /// It adds nothing unless all `ranks` were timed.
  static void annotate(event& step, const step_vote& vote, int ranks) {
    if (total_of(vote.counts(timed_topic)) != ranks) return;
    for (const auto& [topic, digits] : vote.raw().counts) {
      if (!topic.starts_with(exposed_topic)) continue;
      step.fields["exposed." + topic.substr(exposed_topic.size())] =
          to_millionths(sum_of(digits).count() / ranks);
    }
    const auto& passes = vote.counts(pass_topic);
    if (passes.empty()) return;
    const auto longest = time_of(passes.rbegin()->first);
    const auto busy = sum_of(vote.counts(busy_topic)) / total_of(passes);
    step.fields["pass_s"] = to_millionths(longest.count());
    step.fields["bubble"] = to_millionths(std::max(0.0, 1 - busy / longest));
  }

 private:
  static constexpr const char* timed_topic = "stint: timed";
  static constexpr std::string_view exposed_topic = "stint: exposed.";
  static constexpr const char* pass_topic = "stint: pass";
  static constexpr const char* busy_topic = "stint: busy";
};

}  // namespace stint::detail
