#pragma once

#include <algorithm>
#include <cstddef>
#include <string>
#include <vector>

#include <stint/comm/store_bootstrap.hpp>
#include <stint/device/buffer.hpp>
#include <stint/health/detail/checks/known_product.hpp>
#include <stint/health/detail/checks/pair_results.hpp>

namespace stint {
namespace detail {

/// Runs all-reduces with one partner. Gives bytes a second, and throws unless the sums are right.
template <communicator Communicator>
double try_pair(const bootstrap& pair, const typename Communicator::device_type& device) {
  constexpr std::size_t count = 1 << 19;
  constexpr int tries = 4;
  std::vector<std::uint64_t> sent(count);
  fill_pattern(std::as_writable_bytes(std::span{sent}));
  auto got = sent;
  const buffer<std::uint64_t> data{device, count};
  stream_of<Communicator> stream{device};
  device.copy(data.data(), sent.data(), count * 8, stream);
  Communicator link{pair, device};
  const double time = best_of(tries, [&] {
    link.all_reduce(data, stream, reduction::sum);
    link.wait();
  });
  device.copy(got.data(), data.data(), count * 8, stream);
  stream.synchronize();
  pair.exchange("done");  // Ending the communicator could cut the partner short.
  for (auto& each : sent) each <<= unsigned{tries};
  if (got != sent) throw error{"the sums are wrong"};
  return count * 8 / time;
}

}  // namespace detail

/// Checks the network between ranks. Each rank does all-reduces with up to three partners, each
/// pair on a communicator of its own. A rank fails if all of its pairs are broken or slow, and is
/// warned if one is. The call is collective, and blocks.
///
/// Of `self` it uses the rank, size, host, domain, address and timeout. `rendezvous` must be
/// empty, and every rank reads every other's results there.
template <communicator Communicator>
check_result check_pairs(const any_store& rendezvous, const bootstrap& self,
                         const typename Communicator::device_type& device) {
  // Twice the timeout for a broken pair's connection and calls, and once more for a late start.
  const auto all = bootstrap_through(rendezvous, self.rank, self.size, 3 * self.timeout);
  detail::pair_results results{all.exchange(self.host + "\n" + self.domain)};
  for (int round = 0; round < results.rounds(); ++round) {
    const int partner = results.partner_of(self.rank, round);
    std::string outcome;
    if (partner < self.size) try {
        auto pair = self;
        pair.rank = self.rank < partner ? 0 : 1;
        pair.size = 2;
        const auto name =
            std::to_string(round) + "-" + std::to_string(std::min(self.rank, partner));
        pair.exchange =
            bootstrap_through(rendezvous, pair.rank, 2, self.timeout, "pair-" + name).exchange;
        outcome =
            std::to_string(static_cast<std::int64_t>(detail::try_pair<Communicator>(pair, device)));
      } catch (const error& problem) {
        outcome = std::string{"!"} + problem.what();
      }
    results.add(round, all.exchange(outcome));
  }
  return results.verdict_on(self.rank);
}

}  // namespace stint
