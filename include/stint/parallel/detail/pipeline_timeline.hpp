#pragma once

#include <fmt/core.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include <stint/core/error.hpp>
#include <stint/parallel/pipeline_schedule.hpp>

namespace stint::detail {

inline bool is_forward(const pipeline_action& action) {
  return action.what == pipeline_action::kind::forward;
}

/// Checks a schedule by simulating it, and tells when each of its actions ends.
///
/// All ranks compute the same times, which therefore give them one order for their transfers. The
/// real times may be any others without a deadlock. Each action takes one tick, and so does each
/// transfer: if transfers took no time, a rank would receive each input only when it needs it.
class pipeline_timeline {
 public:
  using tick = std::int64_t;

  /// Throws `config_error` for a schedule that is incomplete or would deadlock.
  pipeline_timeline(const pipeline_schedule& schedule, bool with_backward)
      : stages_{schedule.stages}, micro_batches_{schedule.micro_batches} {
    require_schedule_size(stages_, micro_batches_);
    place_stages(schedule);
    require_each_action_once(schedule);
    ranks_ = schedule.ranks;
    if (!with_backward) {
      for (auto& each : ranks_) std::erase_if(each, std::not_fn(is_forward));
    }
    simulate();
  }

  const std::vector<pipeline_action>& actions_of(int rank) const {
    return ranks_[static_cast<std::size_t>(rank)];
  }

  const std::vector<int>& ranks_of_stages() const { return ranks_of_stages_; }
  int rank_of(const pipeline_action& action) const {
    return ranks_of_stages_[static_cast<std::size_t>(action.stage)];
  }

  tick end_of(const pipeline_action& action) const { return ends_[index_of(action)]; }

  /// The action whose output is this one's input.
  std::optional<pipeline_action> producer_of(const pipeline_action& action) const {
    return neighbour_of(action, is_forward(action) ? -1 : 1);
  }

  std::optional<pipeline_action> consumer_of(const pipeline_action& action) const {
    return neighbour_of(action, is_forward(action) ? 1 : -1);
  }

 private:
  static constexpr tick not_ended = 0;
  static constexpr int no_rank = -1;

  static std::string text_of(const pipeline_action& action) {
    return fmt::format("the {} of micro-batch {} on stage {}",
                       is_forward(action) ? "forward" : "backward", action.micro_batch,
                       action.stage);
  }

  std::size_t action_count() const {
    return static_cast<std::size_t>(stages_ * micro_batches_) * 2;
  }

  std::size_t index_of(const pipeline_action& action) const {
    const int forward = action.stage * micro_batches_ + action.micro_batch;
    return static_cast<std::size_t>(forward) * 2 + (is_forward(action) ? 0 : 1);
  }

  std::optional<pipeline_action> neighbour_of(pipeline_action action, int direction) const {
    action.stage += direction;
    if (action.stage < 0 || action.stage == stages_) return std::nullopt;
    return action;
  }

  void place_stages(const pipeline_schedule& schedule) {
    ranks_of_stages_.assign(static_cast<std::size_t>(stages_), no_rank);
    for (int rank = 0; const auto& actions : schedule.ranks) {
      for (const auto& each : actions) {
        if (each.stage < 0 || each.stage >= stages_ || each.micro_batch < 0 ||
            each.micro_batch >= micro_batches_) {
          throw config_error{
              fmt::format("the schedule gives rank {} {}, but has {} stages and {} micro-batches",
                          rank, text_of(each), stages_, micro_batches_)};
        }
        auto& owner = ranks_of_stages_[static_cast<std::size_t>(each.stage)];
        if (owner != no_rank && owner != rank) {
          throw config_error{fmt::format(
              "the schedule puts stage {} on ranks {} and {}; a stage must be on one rank",
              each.stage, owner, rank)};
        }
        owner = rank;
      }
      ++rank;
    }
  }

  void require_each_action_once(const pipeline_schedule& schedule) const {
    std::vector<int> counts(action_count());
    for (const auto& actions : schedule.ranks) {
      for (const auto& each : actions) ++counts[index_of(each)];
    }
    using enum pipeline_action::kind;
    for (int i = 0; i < stages_ * micro_batches_; ++i) {
      for (const auto what : {forward, backward}) {
        const pipeline_action action{what, i / micro_batches_, i % micro_batches_};
        if (const int count = counts[index_of(action)]; count != 1) {
          throw config_error{fmt::format("the schedule has {} {} times; it must have it once",
                                         text_of(action), count)};
        }
      }
    }
  }

  /// What must have ended before the action can start. The last stage turns round by itself.
  std::optional<pipeline_action> prerequisite_of(const pipeline_action& action) const {
    if (const auto producer = producer_of(action); producer || is_forward(action)) return producer;
    return pipeline_action{pipeline_action::kind::forward, action.stage, action.micro_batch};
  }

  /// Runs a rank's actions from `next` on, until one has to wait. True if any ran.
  bool advance(const std::vector<pipeline_action>& actions, std::size_t& next) {
    const auto first = next;
    for (; next < actions.size(); ++next) {
      const auto& action = actions[next];
      auto start = next > 0 ? end_of(actions[next - 1]) : 0;
      if (const auto before = prerequisite_of(action)) {
        if (end_of(*before) == not_ended) break;
        const bool is_remote = rank_of(*before) != rank_of(action);
        start = std::max(start, end_of(*before) + (is_remote ? 1 : 0));
      }
      ends_[index_of(action)] = start + 1;
    }
    return next > first;
  }

  void simulate() {
    ends_.assign(action_count(), not_ended);
    std::vector<std::size_t> next(ranks_.size());
    for (bool has_moved = true; std::exchange(has_moved, false);) {
      for (std::size_t rank = 0; rank < ranks_.size(); ++rank)
        has_moved = advance(ranks_[rank], next[rank]) || has_moved;
    }
    std::string stuck;
    for (std::size_t rank = 0; rank < ranks_.size(); ++rank) {
      if (next[rank] == ranks_[rank].size()) continue;
      const auto& action = ranks_[rank][next[rank]];
      stuck += fmt::format("{}on rank {}, {} waits for {}", stuck.empty() ? "" : "; ", rank,
                           text_of(action), text_of(*prerequisite_of(action)));
    }
    if (!stuck.empty()) throw config_error{"the schedule would deadlock: " + stuck};
  }

  int stages_;
  int micro_batches_;
  std::vector<int> ranks_of_stages_;
  std::vector<std::vector<pipeline_action>> ranks_;
  std::vector<tick> ends_;
};

}  // namespace stint::detail
