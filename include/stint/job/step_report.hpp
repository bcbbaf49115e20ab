#pragma once

#include <optional>

namespace stint {

/// What a rank says about a step when it commits it.
struct step_report {
  /// For the event log, which takes the coordinator's values. Give those of the global batch.
  std::optional<double> loss{};
  double flops = 0;
  /// If any rank sets this, the step counts and the data moves on, but no rank updates.
  bool skip = false;
};

}  // namespace stint
