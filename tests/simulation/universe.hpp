#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <set>
#include <utility>

#include <stint/elastic/detail/membership/job_shape.hpp>

#include "history.hpp"

namespace simulation {

class machine;

/// The state that the simulated processes of one schedule share. `world` sets it up and runs it.
struct universe {
  universe(unsigned seed, bug which) : time{seed}, planted{which} {}

  scheduler time;
  bug planted;
  outcome result;
  memory_store store;
  history past{store, result, planted};
  job_shape shape;
  std::map<process_id, machine*> machines;
  std::map<std::int64_t, member_list> sealed;

  /// The generation that each one's candidate took over from, or 0.
  std::map<std::int64_t, std::int64_t> predecessors;
  std::map<round_id, std::set<process_id>> outcomes;  ///< Who has had each round's verdict.

  std::int64_t steps = 12;
  std::size_t large_bytes = 4096;  ///< Of each agreement of a restore.
  double longest_step = 0.03;
  double longest_write = time.one_in(3) ? 0.5 : 0.05;
  bool sharded = false;
  bool has_racks = false;  ///< Two NVLink domains, over which the hosts alternate.
  bool deaths_are_provable = false;
  bool completed = false;
  bool may_be_recorded_complete = false;
  std::int64_t newest_claim = 0;
  std::int64_t kept_generations = 1 + time.pick(2);

  /// One side of a partition, and when it heals. Its routers may say so, or stay silent.
  std::set<process_id> cut_off;
  std::set<process_id> cut_from;  ///< If not empty, the first side still reaches all but these.
  instant healed;
  bool reports_unreachable = false;
  bool minority_must_lose = false;
  instant store_stall_ends;

  /// Prints a line of the schedule's trace, if `is_traced`.
  void trace(process_id who, const std::function<std::string()>& what) const {
    if (is_traced) fmt::print("{:.4f} {}: {}\n", time.elapsed(), who, what());
  }

  bool is_traced = false;

  bool separates(process_id a, process_id b) const {
    const bool is_beyond = cut_from.empty() || cut_from.contains(a) || cut_from.contains(b);
    return time.now() < healed && cut_off.contains(a) != cut_off.contains(b) && is_beyond;
  }
};

}  // namespace simulation
