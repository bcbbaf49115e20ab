#include <stint/metrics/detail/clock_alignment.hpp>
#include <stint/metrics/detail/goodput_accounting.hpp>
#include <stint/metrics/ledger.hpp>

namespace stint {

std::multimap<double, const event*> align_clocks(const std::vector<event>& events) {
  return detail::clock_aligner{events}.events();
}

run_summary summarise(const std::vector<event>& events, std::optional<double> until) {
  detail::goodput_accounting books;
  for (const auto& [time, news] : align_clocks(events)) books.add(time, *news);
  return std::move(books).close(until);
}

}  // namespace stint
