#include <stint/metrics/detail/bookkeeper.hpp>
#include <stint/metrics/detail/one_clock.hpp>
#include <stint/metrics/ledger.hpp>

namespace stint {

run_summary summarise(const std::vector<event>& events, std::optional<double> until) {
  detail::bookkeeper books;
  for (const auto& [time, news] : detail::on_one_clock(events)) books.add(time, *news);
  return std::move(books).close(until);
}

}  // namespace stint
