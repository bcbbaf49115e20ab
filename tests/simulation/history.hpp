#pragma once

#include <algorithm>
#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include <stint/checkpoint/detail/policy/retention.hpp>
#include <stint/elastic/detail/membership/rendezvous/records.hpp>

#include "memory_store.hpp"
#include "scenario.hpp"
#include "scheduler.hpp"

namespace simulation {

using stint::version;

/// What training has left in memory and in storage, and which of it a job may still go on from.
/// Snapshots and checkpoints are only names here; retention and the fork records are the real ones.
class history {
 public:
  history(const memory_store& store, outcome& result, bug planted)
      : run_{memory_store{store.objects}}, records_{run_}, result_{&result}, planted_{planted} {}

  /// What `generation` goes on from, given the newest live state and its members' hosts.
  version start_of(std::int64_t generation, std::optional<version> live,
                   const std::set<int>& hosts) {
    if (const auto known = starts_.find(generation); known != starts_.end()) return known->second;
    if (live) return starts_[generation] = *live;
    const auto saved = newest_checkpoint();
    auto start = std::max(saved, newest_snapshot(hosts, generation));
    if (planted_ != bug::forks_unrecorded) records_.record_fork(generation, start);
    if (start == version{}) start = {generation, 0};
    return starts_[generation] = start;
  }

  void apply(version before, version after) {
    const auto [known, is_new] = parents_.emplace(after, before);
    result_->require(known->second == before, "one step was applied to two different states");
    if (!is_new || before != starts_.at(after.generation) || is_abandoned(after)) return;
    result_->require(!is_abandoned(before), "an abandoned step came back");
    forks_[after.generation] = before;
  }

  bool is_abandoned(version at) const {
    return std::any_of(forks_.upper_bound(at.generation), forks_.end(),
                       [&](const auto& fork) { return fork.second < at; });
  }

  // Snapshots.

  struct snapshot_shard {
    version at;
    int rank;
    int ranks;
    process_id writer;
  };

  /// As in the shared-memory pool, a process keeps `secured` and the version that it is writing.
  void put(int host, const snapshot_shard& copy, version secured) {
    std::erase_if(pools_[host], [&](const snapshot_shard& each) {
      return each.writer == copy.writer && each.at != secured && each.at != copy.at;
    });
    pools_[host].push_back(copy);
  }

  void lose_host(int host) { pools_.erase(host); }

  // Checkpoints.

  void finish_shard(version at, int ranks) {
    if (++finished_shards_[at] < ranks) return;
    const auto before = newest_checkpoint();
    run_.create(manifest_key(checkpoint_key(at)), {});
    const bool is_zombie = records_.has_successor(at.generation);
    if (is_zombie && records_.is_abandoned(at)) result_->meet(danger::zombie_retention);
    if (!is_zombie || planted_ == bug::zombies_delete) remove_older(run_, at, {2, 0, is_complete});
    result_->require(newest_checkpoint() >= before,
                     "retention deleted the newest sound checkpoint");
  }

 private:
  version newest_checkpoint() const {
    for (auto begun = begun_checkpoints(run_); !begun.empty(); begun.pop_back()) {
      if (!records_.is_abandoned(begun.back())) return begun.back();
    }
    return {};
  }

  version newest_snapshot(const std::set<int>& hosts, std::int64_t generation) {
    std::map<version, std::set<int>> ranks;
    version newest;
    for (const int host : hosts) {
      for (const auto& each : pools_[host]) {
        ranks[each.at].insert(each.rank);
        const bool is_complete = std::ssize(ranks[each.at]) == each.ranks;
        if (is_complete && each.at > newest && each.at.generation < generation &&
            !records_.is_abandoned(each.at)) {
          newest = each.at;
        }
      }
    }
    return newest;
  }

  stint::any_store run_;
  generation_records records_;
  outcome* result_;
  bug planted_;
  std::map<std::int64_t, version> starts_;
  std::map<std::int64_t, version> forks_;  ///< Of the generations that have made a step.
  std::map<version, version> parents_;
  std::map<int, std::vector<snapshot_shard>> pools_;
  std::map<version, int> finished_shards_;
};

}  // namespace simulation
