#pragma once

#include <cstdint>
#include <vector>

#include <stint/core/config.hpp>

// The order in which a pipeline's ranks compute, as data.
namespace stint {

/// One call of a stage's forward or backward function.
struct pipeline_action {
  enum class kind : std::uint8_t { forward, backward };

  kind what = kind::forward;
  int stage = 0;
  int micro_batch = 0;

  bool operator==(const pipeline_action&) const = default;
};

/// Each rank's actions in one pass, in order. A stage is on the rank that lists its actions, and a
/// rank may have several stages. The transfers follow from the actions.
struct pipeline_schedule {
  int stages = 0;
  int micro_batches = 0;
  std::vector<std::vector<pipeline_action>> ranks{};
};

/// 1F1B: after a warm-up of forwards, each rank alternates a forward with a backward. Each rank has
/// `interleave` stages, and stage `s` is on rank `s % ranks`. Interleaving divides the bubble by
/// that factor, and multiplies the transfers by it.
STINT_INLINE pipeline_schedule one_forward_one_backward(int ranks, int micro_batches,
                                                        int interleave = 1);

/// 1F1B with twice the warm-up, which an interleaved schedule has anyway. A stage then has other
/// work while a transfer is under way, and keeps the activations of up to twice the micro-batches.
STINT_INLINE pipeline_schedule eager_one_forward_one_backward(int ranks, int micro_batches);

namespace detail {

/// Throws `config_error` for a schedule that would be empty, or too large to be meant.
STINT_INLINE void require_schedule_size(std::int64_t stages, std::int64_t micro_batches);

}  // namespace detail
}  // namespace stint

#ifndef STINT_SEPARATE_COMPILATION
#include <stint/parallel/pipeline_schedule.ipp>
#endif
