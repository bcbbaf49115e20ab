#include <fmt/core.h>

#include <algorithm>
#include <cstddef>
#include <deque>
#include <limits>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include <stint/core/detail/hash.hpp>
#include <stint/parallel/detail/pipeline_plan.hpp>
#include <stint/parallel/detail/pipeline_timeline.hpp>

namespace stint::detail {

/// Hands out numbers from zero on, and prefers the last that was given back.
class index_pool {
 public:
  std::size_t take() {
    if (free_.empty()) return size_++;
    const auto index = free_.back();
    free_.pop_back();
    return index;
  }

  void give_back(std::size_t index) { free_.push_back(index); }
  std::size_t size() const { return size_; }

 private:
  std::vector<std::size_t> free_;
  std::size_t size_ = 0;
};

/// Makes one rank's plan by walking the timeline.
///
/// Both ends of a transfer queue it at the tick at which its producer ends, and the transfers of
/// one tick are a batch. A receive thus precedes the action that the rank is computing at that
/// tick.
class pipeline_planner {
 public:
  pipeline_planner(const pipeline_timeline& timeline, int rank, bool with_backward)
      : timeline_{&timeline}, rank_{rank}, with_backward_{with_backward} {
    for (const auto& action : timeline.actions_of(rank)) {
      if (const auto producer = timeline.producer_of(action); is_remote(producer))
        producers_[timeline.end_of(*producer)].push_back(*producer);
      if (is_remote(timeline.consumer_of(action)))
        producers_[timeline.end_of(action)].push_back(action);
    }
  }

  pipeline_plan plan() && {
    for (const auto& action : timeline_->actions_of(rank_)) {
      add_batches_before(timeline_->end_of(action));
      add_step(action);
    }
    add_batches_before(std::numeric_limits<tick>::max());
    plan_.buffers = buffers_.size();
    plan_.slots = static_cast<int>(slots_.size());
    plan_.ranks_of_stages = timeline_->ranks_of_stages();
    return std::move(plan_);
  }

 private:
  using tick = pipeline_timeline::tick;
  using buffer_index = pipeline_plan::buffer_index;

  /// An action waits for the oldest send if more than these may be under way, which bounds memory.
  static constexpr std::size_t most_pending_sends = 2;

  /// An action's output, on its way to the consumer.
  struct message {
    buffer_index buffer;
    std::optional<std::size_t> batch{};
  };

  /// What a forward keeps for its backward.
  struct saved_input {
    std::size_t slot;
    std::optional<buffer_index> buffer;
  };

  static auto key_of(const pipeline_action& action) {
    return std::tuple{action.what, action.stage, action.micro_batch};
  }

  bool is_remote(const std::optional<pipeline_action>& action) const {
    return action && timeline_->rank_of(*action) != rank_;
  }

  void add_batches_before(tick end) {
    while (!producers_.empty() && producers_.begin()->first < end) {
      const auto index = plan_.batches.size();
      auto& batch = plan_.batches.emplace_back();
      for (const auto& producer : producers_.begin()->second) {
        if (is_remote(producer)) {
          batch.receives.push_back({timeline_->rank_of(producer), buffers_.take()});
          outputs_.emplace(key_of(producer), message{batch.receives.back().buffer, index});
        } else {
          const auto buffer = take_output_of(producer).buffer;
          batch.sends.push_back({timeline_->rank_of(*timeline_->consumer_of(producer)), buffer});
          pending_sends_.push_back({buffer, index});
        }
      }
      producers_.erase(producers_.begin());
    }
  }

  message take_output_of(const pipeline_action& producer) {
    return outputs_.extract(key_of(producer)).mapped();
  }

  void add_step(const pipeline_action& action) {
    pipeline_plan::step step{action, plan_.batches.size()};
    if (const auto producer = timeline_->producer_of(action)) {
      const auto input = take_output_of(*producer);
      step.in = input.buffer;
      await(input.batch, step);
    }
    if (pending_sends_.size() > most_pending_sends) await(pending_sends_.front().batch, step);
    if (timeline_->consumer_of(action)) {
      step.out = buffers_.take();
      outputs_.emplace(key_of(action), message{*step.out});
    }
    assign_slot(step);
    plan_.steps.push_back(step);
  }

  /// Batches end in order, so a wait for one also frees the buffers of all sends up to it.
  void await(std::optional<std::size_t> batch, pipeline_plan::step& step) {
    if (batch <= last_awaited_) return;
    step.awaited = last_awaited_ = batch;
    for (; !pending_sends_.empty() && pending_sends_.front().batch <= batch;
         pending_sends_.pop_front())
      buffers_.give_back(pending_sends_.front().buffer);
  }

  /// A slot and a forward's input are held until the backward, if there is one.
  void assign_slot(pipeline_plan::step& step) {
    const std::pair key{step.action.stage, step.action.micro_batch};
    if (is_forward(step.action)) {
      saved_.emplace(key, saved_input{slots_.take(), step.in});
    } else if (step.in) {
      buffers_.give_back(*step.in);
    }
    const auto [slot, buffer] = saved_.at(key);
    step.slot = static_cast<int>(slot);
    if (is_forward(step.action) && with_backward_) return;
    saved_.erase(key);
    slots_.give_back(slot);
    if (buffer) buffers_.give_back(*buffer);
  }

  const pipeline_timeline* timeline_;
  int rank_;
  bool with_backward_;
  /// By their ends, the actions whose outputs this rank has yet to send or receive.
  std::map<tick, std::vector<pipeline_action>> producers_;
  std::map<std::tuple<pipeline_action::kind, int, int>, message> outputs_;
  std::map<std::pair<int, int>, saved_input> saved_;
  std::deque<message> pending_sends_;
  std::optional<std::size_t> last_awaited_;
  index_pool buffers_;
  index_pool slots_;
  pipeline_plan plan_;
};

pipeline_plan plan_pass(const pipeline_schedule& schedule, int rank, bool with_backward) {
  const pipeline_timeline timeline{schedule, with_backward};
  return pipeline_planner{timeline, rank, with_backward}.plan();
}

std::string summary_of(const pipeline_schedule& schedule) {
  std::vector<int> numbers;
  for (const auto& actions : schedule.ranks) {
    numbers.push_back(static_cast<int>(actions.size()));
    for (const auto& [what, stage, micro_batch] : actions)
      numbers.insert(numbers.end(), {static_cast<int>(what), stage, micro_batch});
  }
  return fmt::format("{} stages and {} micro-batches in the order {:016x}", schedule.stages,
                     schedule.micro_batches, hash_of(std::as_bytes(std::span{numbers})));
}

}  // namespace stint::detail
