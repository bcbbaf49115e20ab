#include <fmt/core.h>

#include <algorithm>
#include <cstdint>
#include <vector>

#include <stint/core/error.hpp>
#include <stint/core/mesh.hpp>
#include <stint/parallel/pipeline_schedule.hpp>

namespace stint {
namespace detail {

void require_schedule_size(std::int64_t stages, std::int64_t micro_batches) {
  constexpr std::int64_t most_forwards = 1'000'000;
  if (stages >= 1 && micro_batches >= 1 && stages <= most_forwards / micro_batches) return;
  throw config_error{
      fmt::format("a pipeline cannot have {} stages and {} micro-batches: it needs at least one of "
                  "each, and their product may be at most {}",
                  stages, micro_batches, most_forwards)};
}

/// The 1F1B family. Each rank warms up with `lead` more forwards than the next rank.
///
/// The micro-batches go through a rank's stages in groups. A group has at least one micro-batch for
/// each rank, so that its first is back from the last rank when the first rank has done its last.
inline pipeline_schedule alternating_schedule(int ranks, int micro_batches, int interleave,
                                              int lead) {
  if (ranks < 1 || interleave < 1) {
    throw config_error{
        fmt::format("a pipeline needs at least one rank and one stage on each, not {} and {}",
                    ranks, interleave)};
  }
  require_schedule_size(std::int64_t{ranks} * interleave, micro_batches);
  const int groups = std::max(1, micro_batches / ranks);
  const int largest_group = (micro_batches - 1) / groups + 1;

  struct turn {
    int chunk;  ///< Which of a rank's stages, for a forward. A backward counts from the other end.
    int micro_batch;
  };
  std::vector<turn> turns;
  for (int group = 0; group < groups; ++group) {
    const auto [begin, end] = position{group, groups}.share_of(micro_batches);
    for (int chunk = 0; chunk < interleave; ++chunk) {
      for (auto each = begin; each < end; ++each) turns.push_back({chunk, static_cast<int>(each)});
    }
  }

  pipeline_schedule made{ranks * interleave, micro_batches};
  for (int rank = 0; rank < ranks; ++rank) {
    auto& actions = made.ranks.emplace_back();
    const int warm_up = (interleave - 1) * largest_group + lead * (ranks - 1 - rank);
    auto next = turns.begin();
    const auto forward = [&] {
      if (next == turns.end()) return;
      actions.push_back(
          {pipeline_action::kind::forward, next->chunk * ranks + rank, next->micro_batch});
      ++next;
    };
    for (int i = 0; i < warm_up; ++i) forward();
    for (const auto [chunk, micro_batch] : turns) {
      forward();
      actions.push_back(
          {pipeline_action::kind::backward, (interleave - 1 - chunk) * ranks + rank, micro_batch});
    }
  }
  return made;
}

}  // namespace detail

pipeline_schedule one_forward_one_backward(int ranks, int micro_batches, int interleave) {
  return detail::alternating_schedule(ranks, micro_batches, interleave, interleave > 1 ? 2 : 1);
}

pipeline_schedule eager_one_forward_one_backward(int ranks, int micro_batches) {
  return detail::alternating_schedule(ranks, micro_batches, 1, 2);
}

}  // namespace stint
