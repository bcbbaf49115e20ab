#pragma once

#include <array>
#include <bitset>
#include <cstdint>
#include <string>

namespace simulation {

/// A rule of the protocol that a run leaves out on purpose, to show that the simulation notices.
enum class bug : std::uint8_t {
  none,
  newest_verdict_dropped,
  zombies_trusted,
  unreachable_taken_for_dead,
  forks_unrecorded,
  zombies_delete,
  requests_dropped,
  silent_neighbours_untold,
};

/// The dangers in the table of `docs/protocol.md`. Some schedule must meet each of them.
enum class danger : std::uint8_t {
  partition,
  newcomer_meets_living_job,
  frozen_coordinator_wakes,
  zombie_retention,
  vote_cut_short,
  holder_dies_before_copy,
  torn_state,
  first_process_alone,
  another_job,
  winner_told_it_lost,
  store_stalls,
  deep_tree,
  hung_thread,
  slow_leaver,
  large_verdict_fetched,
  pruned_generation_claimed,
  pruned_generation_sealed,
  rank_moved,
  host_left_out,
  tree_edge_dead,
};

inline constexpr std::array danger_names{"a partition with claims on both sides",
                                         "a newcomer that cannot reach a living job",
                                         "a zombie wakes with a step that others have redone",
                                         "a zombie's retention",
                                         "a vote is cut short",
                                         "a shard's holder dies before its copy is made",
                                         "a torn update or a half-healed rank",
                                         "the first process restarted is alone",
                                         "another job uses the run directory",
                                         "a retried create tells the winner that it lost",
                                         "the store stalls",
                                         "a rejoin request goes through a relay",
                                         "a training thread hangs",
                                         "a leaver is slow to exit",
                                         "a candidate fetches a large verdict",
                                         "a pruned generation is claimed again",
                                         "a pruned generation is sealed again",
                                         "a process asks for another rank",
                                         "a host is left out for a bad link",
                                         "the link between two neighbours in the tree is dead"};

/// How a schedule went.
struct outcome {
  std::string violation{};  ///< The first invariant that was broken.
  std::bitset<danger_names.size()> dangers{};

  void meet(danger which) { dangers.set(static_cast<std::size_t>(which)); }

  void require(bool holds, const char* otherwise) {
    if (!holds && violation.empty()) violation = otherwise;
  }
};

}  // namespace simulation
