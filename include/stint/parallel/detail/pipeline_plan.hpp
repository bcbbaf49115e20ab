#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <vector>

#include <stint/core/config.hpp>
#include <stint/parallel/pipeline_schedule.hpp>

namespace stint::detail {

/// All that one rank does in a pass: its actions, its transfers, and the buffers that they use.
///
/// Every rank takes its actions and its batches of transfers from one global order. So a pass
/// cannot deadlock, even if each batch blocks its caller until the peers have made theirs.
struct pipeline_plan {
  using buffer_index = std::size_t;

  struct transfer {
    int peer;
    buffer_index buffer;
  };

  /// Transfers that progress together. They start after the rank's earlier actions and batches.
  struct batch {
    std::vector<transfer> sends{};
    std::vector<transfer> receives{};
  };

  struct step {
    pipeline_action action;
    std::size_t batches_before = 0;        ///< So many batches are queued before the action.
    std::optional<std::size_t> awaited{};  ///< The batch that must have ended before it.
    int slot = 0;
    std::optional<buffer_index> in{};
    std::optional<buffer_index> out{};
  };

  std::vector<batch> batches{};
  std::vector<step> steps{};
  std::size_t buffers = 0;
  int slots = 0;
  std::vector<int> ranks_of_stages{};
};

/// Throws `config_error` for a schedule that is incomplete or would deadlock.
STINT_INLINE pipeline_plan plan_pass(const pipeline_schedule& schedule, int rank,
                                     bool with_backward);

/// A short text that differs for schedules that differ.
STINT_INLINE std::string summary_of(const pipeline_schedule& schedule);

}  // namespace stint::detail

#ifndef STINT_SEPARATE_COMPILATION
#include <stint/parallel/detail/pipeline_plan.ipp>
#endif
