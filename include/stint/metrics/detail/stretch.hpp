#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <string>

namespace stint::detail {

/// Finds the value that most of a sequence has, in constant memory, by Boyer and Moore's vote.
template <class T>
struct majority_vote {
  T candidate{};
  double lead = 0;  ///< The candidate has at least this many votes.

  void add(const T& value, double votes = 1) {
    lead += value == candidate ? votes : -votes;
    if (lead >= 0) return;
    candidate = value;
    lead = -lead;
  }

  /// True if the candidate has three quarters of the votes, and false if it has under half.
  bool is_clear(double votes) const { return lead >= votes / 2; }

  template <class Io>
  friend void fields(Io io, majority_vote& self) {
    io("candidate", self.candidate);
    io("lead", self.lead);
  }
};

/// The sums over consecutive steps of one generation. Times are in seconds.
struct stretch {
  std::string kind{};  ///< Stretches of one kind have done the same work on as many ranks.
  std::int64_t generation = 0;
  std::int64_t first_step = 0;
  std::int64_t last_step = 0;
  double begin = 0;
  double end = 0;
  double ranks = 0;
  bool spans_hosts = false;

  double steps = 0;
  double working = 0;  ///< Without the stalls, which the ledger charges to causes of their own.
  double squares = 0;  ///< Of each step's working time.
  double stalls = 0;

  double timed = 0;  ///< The steps that the next three sums are of.
  double compute = 0;
  double waiting = 0;
  double communication = 0;

  /// The waiting for which the log names the slowest rank. Each second of it is a vote.
  double named = 0;
  majority_vote<std::int64_t> slowest_rank{};
  majority_vote<std::string> slowest_host{};

  double pace() const { return working / steps; }

  /// The standard deviation of a step.
  double jitter() const { return std::sqrt(std::max(0.0, squares / steps - pace() * pace())); }

  bool names_slowest() const { return named > 0 && named >= waiting / 2; }
  bool has_slowest_rank() const { return names_slowest() && slowest_rank.is_clear(named); }
  bool has_slowest_host() const {
    return has_slowest_rank() || (spans_hosts && names_slowest() && slowest_host.is_clear(named));
  }

  /// Adds the steps that follow these.
  void extend(const stretch& next) {
    last_step = next.last_step;
    end = next.end;
    for (const auto sum : sums()) this->*sum += next.*sum;
    slowest_rank.add(next.slowest_rank.candidate, next.slowest_rank.lead);
    slowest_host.add(next.slowest_host.candidate, next.slowest_host.lead);
  }

  /// Drops the steps after one of these, taking all steps to be alike.
  void cut_after(std::int64_t step) {
    const double kept = static_cast<double>(step - first_step + 1) /
                        static_cast<double>(last_step - first_step + 1);
    last_step = step;
    end = begin + kept * (end - begin);
    for (const auto sum : sums()) this->*sum *= kept;
    slowest_rank.lead *= kept;
    slowest_host.lead *= kept;
  }

  template <class Io>
  friend void fields(Io io, stretch& self) {
    io("kind", self.kind);
    io("generation", self.generation);
    io("first_step", self.first_step);
    io("last_step", self.last_step);
    io("begin", self.begin);
    io("end", self.end);
    io("ranks", self.ranks);
    io("spans_hosts", self.spans_hosts);
    io("steps", self.steps);
    io("working", self.working);
    io("squares", self.squares);
    io("stalls", self.stalls);
    io("timed", self.timed);
    io("compute", self.compute);
    io("waiting", self.waiting);
    io("communication", self.communication);
    io("named", self.named);
    io("slowest_rank", self.slowest_rank);
    io("slowest_host", self.slowest_host);
  }

 private:
  static std::array<double stretch::*, 9> sums() {
    return {&stretch::steps,   &stretch::working,       &stretch::squares,
            &stretch::stalls,  &stretch::timed,         &stretch::compute,
            &stretch::waiting, &stretch::communication, &stretch::named};
  }
};

}  // namespace stint::detail
