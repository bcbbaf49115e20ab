#pragma once

#include <cstdint>
#include <optional>

#include <stint/core/time.hpp>

namespace stint {

/// What a rank says about a step when it commits it.
struct step_report {
  /// For the event log, which takes the coordinator's values. Give those of the global batch.
  std::optional<double> loss{};
  double flops = 0;
  /// If any rank sets this, the step counts and the data moves on, but no rank updates.
  bool skip = false;
  /// The size of this rank's share, if shares differ. It is timed only against ranks with the same.
  std::int64_t work = 0;
  /// How long it waited for data, other than in a `data_loader` that is part of the state.
  seconds data_wait{};
  /// How long it computed. By default, that is all but its waits in collectives on the stream of
  /// the commit, which leaves out a graph's, and those of other libraries.
  std::optional<seconds> compute{};
};

}  // namespace stint
