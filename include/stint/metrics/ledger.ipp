#include <algorithm>
#include <cstddef>
#include <utility>

#include <stint/metrics/detail/clock_alignment.hpp>
#include <stint/metrics/detail/goodput_accounting.hpp>
#include <stint/metrics/detail/log_summary.hpp>
#include <stint/metrics/ledger.hpp>

namespace stint {

std::multimap<double, const event*> align_clocks(const std::vector<event>& events) {
  detail::clock_aligner clocks;
  for (const auto& each : events) clocks.note(each);
  clocks.anchor();
  std::multimap<detail::clock_aligner::order, const event*> ordered;
  for (const auto& each : events) ordered.emplace(clocks.order_of(each), &each);
  std::multimap<double, const event*> aligned;
  detail::repeat_filter repeats;
  for (const auto& [order, entry] : ordered) {
    if (!repeats.is_repeat(order.time, *entry)) aligned.emplace(order.time, entry);
  }
  return aligned;
}

run_summary summarise(const std::vector<event>& events, std::optional<double> until) {
  detail::goodput_accounting accounting;
  for (const auto& [time, entry] : align_clocks(events)) accounting.add(time, *entry);
  return accounting.close(until);
}

run_progress replay_run(const any_store& run, const run_observer& observer,
                        const std::function<bool()>& owns_ranks) {
  return detail::log_summary{}.finish({run}, &observer, owns_ranks).value_or(run_progress{});
}

run_progress read_progress(const any_store& run, const std::function<bool()>& owns_ranks) {
  auto stored = detail::log_summary::load(run);
  auto found = stored ? stored->finish({run}, nullptr, owns_ranks) : std::nullopt;
  if (!found) found = detail::log_summary{}.finish({run}, nullptr, owns_ranks);
  auto progress = std::move(found).value_or(run_progress{});
  // These would tell of the part that was read, and so depend on the summary.
  progress.summary.timeline.clear();
  progress.summary.recoveries.clear();
  progress.unreadable_lines = 0;
  progress.first_unreadable.clear();
  auto& incidents = progress.incidents;
  incidents.erase(incidents.begin(),
                  incidents.end() - std::min<std::ptrdiff_t>(5, std::ssize(incidents)));
  return progress;
}

void detail::update_summary(const any_store& run, seconds since_last, const std::stop_token& stop) {
  auto stored = log_summary::load(run);
  if (!stored || !stored->update({run, stop}, since_last)) log_summary{}.update({run, stop}, {});
}

}  // namespace stint
