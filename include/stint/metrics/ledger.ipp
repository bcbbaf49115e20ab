#include <stint/metrics/detail/clock_alignment.hpp>
#include <stint/metrics/detail/goodput_accounting.hpp>
#include <stint/metrics/ledger.hpp>

namespace stint {

std::multimap<double, const event*> align_clocks(const std::vector<event>& events) {
  return detail::clock_aligner{events}.events();
}

run_summary summarise(const std::vector<event>& events, std::optional<double> until) {
  detail::goodput_accounting accounting;
  for (const auto& [time, entry] : align_clocks(events)) accounting.add(time, *entry);
  return std::move(accounting).close(until);
}

}  // namespace stint
