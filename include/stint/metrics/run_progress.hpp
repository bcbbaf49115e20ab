#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include <stint/core/event.hpp>
#include <stint/metrics/incident.hpp>
#include <stint/metrics/run_summary.hpp>

namespace stint {

/// Where a run stands at the end of its log. Times are on one clock, as `align_clocks` gives them.
struct run_progress {
  run_summary summary{};
  /// The newest of each series: `loss`, `step_s`, `mfu`, `ranks`, and each number in an event of
  /// the user's as `EVENT.FIELD`.
  std::map<std::string, double> values{};
  std::optional<std::int64_t> checkpoint_step{};  ///< The newest that is durable and not abandoned.
  std::int64_t wanted_ranks = 0;
  std::optional<event> last_step{};
  std::optional<event> last_fault{};
  std::vector<std::string> last_incidents{};  ///< Up to five sentences, the oldest first.
  std::int64_t unreadable_lines = 0;
  std::string first_unreadable{};     ///< As `path:line`.
  std::vector<incident> incidents{};  ///< The oldest first. Of many thousands, only the latest.
};

/// One value of a series.
struct series_sample {
  std::int64_t step = 0;
  double time = 0;
  double value = 0;
};

/// What `replay_run` calls as it reads, in order of time. Any member may be empty.
struct run_observer {
  std::function<void(const event&)> on_event{};
  /// For an event that a person wants to see, unless every generation has it.
  std::function<void(const event&, const std::string& sentence)> on_incident{};
  std::function<void(const std::string& series, const series_sample&)> on_sample{};
  /// The run has gone back to that step, so the samples of later steps no longer count.
  std::function<void(std::int64_t step)> on_rewind{};
};

}  // namespace stint
