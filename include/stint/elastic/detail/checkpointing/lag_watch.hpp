#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>

#include <stint/core/event.hpp>

namespace stint::detail {

/// Follows from the votes how far the newest checkpoint is behind, since a store that lags cannot
/// be asked. Until it has seen a save succeed, it counts from this process's first step.
class lag_watch {
 public:
  void begin_generation(std::int64_t step) {
    durable_ = std::min(durable_.value_or(step), step);
    under_way_.reset();
  }

  /// At a step whose save is due. Gives an event unless the save before it is durable.
  std::optional<event> note(std::int64_t step, bool is_writing, bool has_failed) {
    const bool lags = is_writing || has_failed;
    if (!lags && under_way_) durable_ = under_way_;
    if (!is_writing) under_way_ = step;
    missed_ = lags ? missed_ + 1 : 0;
    if (!lags) return std::nullopt;
    return event{
        "lag", 0, {{"step", step}, {"steps", step - durable_.value_or(0)}, {"missed", missed_}}};
  }

 private:
  std::optional<std::int64_t> durable_;
  std::optional<std::int64_t> under_way_;
  std::int64_t missed_ = 0;
};

}  // namespace stint::detail
