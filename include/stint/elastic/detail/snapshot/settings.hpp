#pragma once

#include <fmt/core.h>

#include <utility>

#include <stint/core/detail/option_reader.hpp>
#include <stint/elastic/snapshots.hpp>

// Reads and checks the options of the snapshots component.
namespace stint::detail {

inline void read_snapshot_options(const environment& variables, snapshot_options& into) {
  const option_reader read{variables};
  read("SNAPSHOTS", into.snapshots);
  read("SNAPSHOT_EVERY", into.snapshot_every);
  read("REPLICATE_EVERY", into.replicate_every);
  read("REPLICA_GBIT_PER_S", into.replica_gbit_per_s);
  read("MAX_LOST_STEPS", into.max_lost_steps);
  read("SNAPSHOT_MEMORY", into.snapshot_memory);
}

inline void validate(const snapshot_options& setup) {
  constexpr auto require = require_option;
  const auto max_lost_steps = setup.max_lost_steps;
  require(max_lost_steps >= 1 && max_lost_steps <= 1'000'000'000,
          fmt::format("the most steps to lose must be within 1 to 1e9, not {}", max_lost_steps));
  for (const auto& [name, every] : {std::pair{"snapshot_every", setup.snapshot_every},
                                    {"replicate_every", setup.replicate_every}}) {
    require(every >= 1 && every <= max_lost_steps,
            fmt::format("{} is {}, which is not within 1 to max_lost_steps, {}", name, every,
                        max_lost_steps));
  }
  require(setup.replica_gbit_per_s == 0 || setup.replica_gbit_per_s >= 0.001,
          "the replicas' bandwidth must be at least 0.001 Gbit/s, or 0 for no limit");
}

}  // namespace stint::detail
