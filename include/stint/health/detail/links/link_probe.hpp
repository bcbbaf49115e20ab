#pragma once

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <optional>
#include <string>
#include <string_view>
#include <thread>
#include <vector>

#include <stint/core/detail/random.hpp>
#include <stint/elastic/detail/builtin_component.hpp>
#include <stint/health/detail/links/link_survey.hpp>

namespace stint::detail {

/// Measures the paths of a `link_survey`, by having one rank on each host send data that another
/// echoes. It has a channel of its own, so that it neither waits behind a snapshot nor leaves any
/// connection behind.
class link_probe {
 public:
  /// Collective. Unless it `measures_rates`, it only asks for an answer, and all that answer have
  /// the same rate.
  link_probe(generation_state& gen, bool measures_rates)
      : gen_{&gen}, measures_rates_{measures_rates} {
    if (gen.ranks_on_this_host().front() == gen.view.rank()) {
      channel_.emplace(random_bits() | 1U, gen.job->rpc.self().ip, gen.job->secret, nullptr);
      echo_ = channel_->serve(rpc_service::ping,
                              [](std::string_view request) { return std::string{request}; });
    }
    endpoints_ = gen.ranks().collect("the probes", channel_ ? channel_->self() : endpoint{});
  }

  /// Collective, and only the coordinator has a survey. What looks bad is measured again, and each
  /// round waits for all ranks, so a process that was frozen or busy gets further chances.
  void run(link_survey* survey) {
    auto& ranks = gen_->ranks();
    for (int round = 0; round < rounds; ++round) {
      std::vector<std::vector<endpoint>> targets(endpoints_.size());
      const auto paths = survey != nullptr ? survey->doubtful() : std::vector<std::size_t>{};
      if (!ranks.broadcast("paths are left to probe", !paths.empty())) return;
      const auto rank_at = [&](std::size_t path, int measured_path::* end) {
        return static_cast<std::size_t>(survey->first_rank_of(survey->paths()[path].*end));
      };
      for (const auto path : paths) {
        targets[rank_at(path, &measured_path::low)].push_back(
            endpoints_[rank_at(path, &measured_path::high)]);
      }
      const auto mine = ranks.scatter("the paths to probe", targets);
      const auto rates = ranks.collect("the paths' rates", measure(mine));
      std::vector<std::size_t> taken(rates.size());
      for (const auto path : paths) {
        const auto rank = rank_at(path, &measured_path::low);
        survey->record(path, rates[rank].at(taken[rank]++));
      }
    }
  }

 private:
  static constexpr int rounds = 3;
  static constexpr int tries = 3;
  static constexpr std::size_t most_threads = 16;
  static constexpr std::size_t fewest_bytes = std::size_t{16} << 10U;
  static constexpr std::size_t most_bytes = std::size_t{4} << 20U;
  /// An echo of this length shows the path's rate, rather than its latency or a scheduler's delay.
  static constexpr seconds long_enough{0.02};

  /// The answers are awaited together, since a dead path takes the whole timeout. The rates are
  /// measured one at a time, since the paths share this host's port.
  std::vector<double> measure(const std::vector<endpoint>& targets) {
    std::vector<double> rates(targets.size());
    std::atomic<std::size_t> next = 0;
    std::vector<std::jthread> threads;
    while (threads.size() < std::min(targets.size(), most_threads)) {
      threads.push_back(start_thread<std::jthread>("stint-probe", [&] {
        for (auto i = next++; i < targets.size(); i = next++)
          rates[i] = echo(targets[i], 0) ? 1 : 0;
      }));
    }
    threads.clear();
    for (std::size_t i = 0; measures_rates_ && i < targets.size(); ++i) {
      if (rates[i] > 0) rates[i] = std::max(rates[i], rate_to(targets[i]));
    }
    return rates;
  }

  /// Sends more and more, until even the best of a few echoes takes long enough.
  double rate_to(const endpoint& target) {
    for (auto bytes = fewest_bytes;; bytes *= 4) {
      auto best = seconds::max();
      for (int i = 0; i < tries && (best >= long_enough || bytes == most_bytes); ++i) {
        const auto took = echo(target, bytes);
        if (!took) return 2 * static_cast<double>(bytes) / timeout().count();
        best = std::min(best, *took);
      }
      if (best >= long_enough || bytes == most_bytes)
        return 2 * static_cast<double>(bytes) / best.count();
    }
  }

  /// Long enough for TCP to repeat a lost first packet.
  seconds timeout() const { return std::max(gen_->job->rules.heartbeat_timeout / 4, seconds{1.2}); }

  std::optional<seconds> echo(const endpoint& target, std::size_t bytes) try {
    if (!channel_) return std::nullopt;
    auto request = rpc_channel::frame_for(bytes).append(bytes, 'x');
    return time_taken([&] {
      channel_->ask(target, rpc_service::ping, std::move(request), timeout(), gen_->view.stop);
    });
  } catch (const regroup&) {
    return std::nullopt;
  }

  generation_state* gen_;
  bool measures_rates_;
  std::optional<rpc_channel> channel_;  ///< On the lowest rank of each host.
  registration echo_;
  std::vector<endpoint> endpoints_;  ///< On the coordinator, by rank.
};

}  // namespace stint::detail
