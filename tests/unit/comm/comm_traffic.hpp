#pragma once

#include <algorithm>
#include <cctype>
#include <map>
#include <random>
#include <string>
#include <utility>
#include <vector>

#include <stint/comm/detail/host/algorithms.hpp>

#include "support.hpp"

namespace test {

using layout = std::vector<stint::detail::rank_location>;

/// A letter is a rank on that host. A digit after it names the rank's domain.
inline layout layout_of(const std::string& text) {
  layout ranks;
  for (const char each : text) {
    if (std::isdigit(each) == 0) {
      ranks.push_back({{each}});
    } else {
      ranks.back().domain = std::string{"rack "} + each;
    }
  }
  return ranks;
}

/// Ranks fall on up to ten hosts, and those in three domains or in none.
inline std::string random_layout(std::mt19937& random, std::size_t most_ranks) {
  std::vector<std::string> hosts(2 + random() % 9);
  for (char name = 'a'; auto& host : hosts) {
    host = name++;
    if (const auto domain = random() % 4; domain > 0) host += std::to_string(domain);
  }
  std::string text;
  for (auto left = 2 + random() % (most_ranks - 1); left > 0; --left) {
    text += hosts[random() % hosts.size()];
  }
  return text;
}

/// Names the side of a boundary that a rank is on.
using boundary = std::string (*)(const stint::detail::rank_location&);

inline constexpr boundary hosts = [](const stint::detail::rank_location& at) { return at.host; };
inline constexpr boundary domains = [](const stint::detail::rank_location& at) {
  return at.domain.empty() ? at.host : at.domain;
};

/// The transfers of one all-reduce, read from the schedules that the ranks would run.
class traffic {
 public:
  struct crossings {
    std::size_t sides = 0;
    std::size_t bytes = 0;
    std::size_t most_bytes_out = 0;  ///< Of one side.
    /// The most crossings in a chain of transfers of which each waits for the one before.
    int rounds = 0;
  };

  static traffic of(const layout& ranks, std::size_t bytes) { return {ranks, ranks, bytes}; }

  /// The algorithm of a single host, on the best ring: one that enters each host and domain once.
  static traffic of_flat(layout ranks, std::size_t bytes) {
    std::ranges::sort(ranks, {}, [](const auto& at) { return domains(at) + at.host; });
    return {ranks, layout(ranks.size(), {"one host"}), bytes};
  }

  crossings across(boundary side_of) const {
    crossings result;
    std::map<std::string, std::size_t> bytes_out;
    for (const auto& each : ranks_) bytes_out[side_of(each)] = 0;
    result.sides = bytes_out.size();
    std::vector<int> rounds(transfers_.size(), unknown);
    for (std::size_t i = 0; i < transfers_.size(); ++i) {
      const auto& each = transfers_[i];
      result.rounds = std::max(result.rounds, rounds_until(i, side_of, rounds));
      if (!crosses(each, side_of)) continue;
      result.bytes += each.bytes;
      auto& out = bytes_out[side_of(ranks_[each.from])];
      result.most_bytes_out = std::max(result.most_bytes_out, out += each.bytes);
    }
    return result;
  }

 private:
  using schedule = stint::detail::schedule;
  static constexpr int unknown = -1;

  struct transfer {
    std::size_t from;
    std::size_t to;
    std::size_t bytes = 0;
    std::vector<std::size_t> awaits{};
  };

  struct pipe {
    std::vector<std::size_t> transfers;
    std::size_t written = 0;
    std::size_t read = 0;
  };

  traffic(layout ranks, const layout& believed, std::size_t bytes) : ranks_{std::move(ranks)} {
    std::vector<std::uint8_t> data(bytes);
    for (std::size_t rank = 0; rank < ranks_.size(); ++rank) {
      std::vector<schedule> plans;
      stint::detail::host_algorithms algorithms{
          {static_cast<int>(rank), believed}, /*keeps_to_ring=*/false, [&](const schedule& plan) {
            plans.push_back(plan);
          }};
      // The first call also opens the pipes.
      for (int call = 0; call < 2; ++call) {
        plans.clear();
        algorithms.perform({{stint::call_kind::all_reduce, data, data}});
      }
      std::vector<std::size_t> received;
      for (const auto& plan : plans) add(rank, plan, received);
    }
    for (const auto& [ends, each] : pipes_) REQUIRE(each.written == each.read);
  }

  std::size_t next_transfer(std::size_t from, std::size_t to, std::size_t pipe::* count) {
    auto& between = pipes_[{from, to}];
    if (between.*count == between.transfers.size()) {
      between.transfers.push_back(transfers_.size());
      transfers_.push_back({from, to});
    }
    return between.transfers[(between.*count)++];
  }

  /// What a rank sends waits for its sources, and for all that earlier schedules `received`.
  void add(std::size_t rank, const schedule& plan, std::vector<std::size_t>& received) {
    const auto earlier = received;
    for (const auto& flow : plan.receives) {
      received.push_back(next_transfer(static_cast<std::size_t>(flow.peer), rank, &pipe::read));
    }
    for (const auto& flow : plan.sends) {
      const auto number = next_transfer(rank, static_cast<std::size_t>(flow.peer), &pipe::written);
      auto& sent = transfers_[number];
      sent.bytes = flow.bytes.size();
      sent.awaits = earlier;
      for (auto source = flow.source; source; source = plan.receives[*source].source) {
        sent.awaits.push_back(received[earlier.size() + *source]);
      }
    }
  }

  bool crosses(const transfer& each, boundary side_of) const {
    return side_of(ranks_[each.from]) != side_of(ranks_[each.to]);
  }

  int rounds_until(std::size_t done, boundary side_of, std::vector<int>& known) const {
    if (known[done] != unknown) return known[done];
    int before = 0;
    for (const auto each : transfers_[done].awaits) {
      before = std::max(before, rounds_until(each, side_of, known));
    }
    return known[done] = before + (crosses(transfers_[done], side_of) ? 1 : 0);
  }

  layout ranks_;
  std::vector<transfer> transfers_;
  std::map<std::pair<std::size_t, std::size_t>, pipe> pipes_;
};

}  // namespace test
