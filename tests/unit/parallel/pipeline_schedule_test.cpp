// Schedules and the plans that are made from them, without any communicator.
#include <algorithm>
#include <map>
#include <random>
#include <tuple>

#include <stint/parallel/pipeline.hpp>

#include "support.hpp"

using stint::config_error;
using stint::one_forward_one_backward;
using stint::pipeline_action;
using stint::pipeline_schedule;
using stint::detail::pipeline_plan;

namespace {

constexpr auto forward = pipeline_action::kind::forward;
constexpr auto backward = pipeline_action::kind::backward;

pipeline_action producer_of(pipeline_action action) {
  action.stage += action.what == forward ? -1 : 1;
  return action;
}

/// Runs all ranks' plans where a batch blocks its rank, and a transfer needs both ranks to be at
/// it. A buffer holds the action that has written it.
class blocking_ranks {
 public:
  blocking_ranks(const pipeline_schedule& schedule, bool with_backward) {
    for (int rank = 0; rank < std::ssize(schedule.ranks); ++rank) {
      auto& made = ranks_.emplace_back(stint::detail::plan_pass(schedule, rank, with_backward));
      made.buffers.resize(made.plan.buffers);
    }
  }

  /// Whether all ranks got to their ends, with the right input for each action.
  bool run() {
    for (bool has_moved = true; std::exchange(has_moved, false);) {
      for (int rank = 0; rank < std::ssize(ranks_); ++rank) has_moved = advance(rank) || has_moved;
    }
    return is_right_ && std::ranges::all_of(ranks_, [](const rank_state& each) {
             return each.step == each.plan.steps.size() && each.batch == each.plan.batches.size();
           });
  }

 private:
  struct rank_state {
    explicit rank_state(pipeline_plan own) : plan{std::move(own)}, left{plan.batches} {}

    bool is_in_batch() const {
      return batch < (step < plan.steps.size() ? plan.steps[step].batches_before : left.size());
    }

    pipeline_plan plan;
    std::vector<pipeline_plan::batch> left;
    std::vector<pipeline_action> buffers;
    std::map<int, pipeline_plan::step> slots;
    std::size_t step = 0;
    std::size_t batch = 0;
    std::size_t awaited = 0;  ///< On a real stream, the batches from here on may still be running.
  };

  bool advance(int rank) {
    auto& self = ranks_[static_cast<std::size_t>(rank)];
    if (!self.is_in_batch()) return self.step < self.plan.steps.size() && compute(self);
    auto& [sends, receives] = self.left[self.batch];
    const auto sent = std::erase_if(sends, [&](const auto& each) { return deliver(rank, each); });
    if (!sends.empty() || !receives.empty()) return sent > 0;
    ++self.batch;
    return true;
  }

  bool deliver(int from, pipeline_plan::transfer send) {
    auto& peer = ranks_[static_cast<std::size_t>(send.peer)];
    if (!peer.is_in_batch()) return false;
    auto& receives = peer.left[peer.batch].receives;
    const auto match = std::ranges::find(receives, from, &pipeline_plan::transfer::peer);
    if (match == receives.end()) return false;
    peer.buffers.at(match->buffer) = ranks_[static_cast<std::size_t>(from)].buffers.at(send.buffer);
    receives.erase(match);
    return true;
  }

  static bool is_in_transfer(const rank_state& self, std::optional<std::size_t> buffer) {
    const auto uses = [&](const auto& each) { return each.buffer == buffer; };
    for (auto i = self.awaited; i < self.batch; ++i) {
      const auto& [sends, receives] = self.plan.batches[i];
      if (std::ranges::any_of(sends, uses) || std::ranges::any_of(receives, uses)) return true;
    }
    return false;
  }

  bool compute(rank_state& self) {
    const auto& step = self.plan.steps[self.step++];
    if (step.awaited) self.awaited = *step.awaited + 1;
    if (step.out) self.buffers.at(*step.out) = step.action;
    const auto has_input = [&](const pipeline_plan::step& each) {
      return !is_in_transfer(self, each.in) &&
             (!each.in || self.buffers.at(*each.in) == producer_of(each.action));
    };
    is_right_ = is_right_ && has_input(step) && !is_in_transfer(self, step.out) &&
                self.awaited <= self.batch && step.slot < self.plan.slots;
    if (step.action.what == forward) {
      self.slots.insert_or_assign(step.slot, step);
    } else {
      const auto& saved = self.slots.at(step.slot);
      is_right_ =
          is_right_ && has_input(saved) &&
          saved.action == pipeline_action{forward, step.action.stage, step.action.micro_batch};
    }
    return true;
  }

  std::vector<rank_state> ranks_;
  bool is_right_ = true;
};

bool runs_to_its_end(const pipeline_schedule& schedule) {
  return blocking_ranks{schedule, true}.run() && blocking_ranks{schedule, false}.run();
}

/// The time of a pass if a forward takes 1, a backward 2 and a transfer nothing.
int length_of(const pipeline_schedule& schedule) {
  std::map<std::tuple<pipeline_action::kind, int, int>, int> ends;
  std::vector<int> clocks(schedule.ranks.size());
  std::vector<std::size_t> next(clocks.size());
  while (std::ssize(ends) < 2L * schedule.stages * schedule.micro_batches) {
    for (std::size_t rank = 0; rank < clocks.size(); ++rank) {
      if (next[rank] == schedule.ranks[rank].size()) continue;
      const auto action = schedule.ranks[rank][next[rank]];
      const auto [what, stage, micro_batch] = producer_of(action);
      if (stage >= 0 && stage < schedule.stages) {
        if (!ends.contains({what, stage, micro_batch})) continue;
        clocks[rank] = std::max(clocks[rank], ends[{what, stage, micro_batch}]);
      }
      ends[{what, action.stage, micro_batch}] = clocks[rank] += what == forward ? 1 : 2;
      ++next[rank];
    }
  }
  return std::ranges::max(clocks);
}

/// Stages fall on any ranks, and micro-batches take their turns in any order.
pipeline_schedule random_schedule(std::mt19937& random) {
  const auto below = [&](std::size_t end) { return std::size_t{random()} % end; };
  pipeline_schedule made{static_cast<int>(1 + below(7)), static_cast<int>(1 + below(6))};
  made.ranks.resize(1 + below(5));
  std::vector<std::size_t> rank_of(static_cast<std::size_t>(made.stages));
  for (auto& each : rank_of) each = below(made.ranks.size());
  std::vector<int> turns(2 * rank_of.size() * static_cast<std::size_t>(made.micro_batches));
  for (int i = 0; auto& each : turns) each = i++ % made.micro_batches;
  std::ranges::shuffle(turns, random);
  std::map<int, int> done;
  for (const int micro_batch : turns) {
    const int at = done[micro_batch]++;
    const int stage = std::min(at, 2 * made.stages - 1 - at);
    made.ranks[rank_of[static_cast<std::size_t>(stage)]].push_back(
        {at < made.stages ? forward : backward, stage, micro_batch});
  }
  return made;
}

}  // namespace

TEST_SUITE_BEGIN("pipeline_schedule");

TEST_CASE("1F1B of any shape runs to its end, even if every batch of transfers blocks") {
  for (int ranks = 1; ranks <= 6; ++ranks) {
    for (int micro_batches = 1; micro_batches <= 2 * ranks + 3; ++micro_batches) {
      CAPTURE(ranks);
      CAPTURE(micro_batches);
      CHECK(runs_to_its_end(stint::eager_one_forward_one_backward(ranks, micro_batches)));
      for (int interleave = 1; interleave <= 4; ++interleave)
        CHECK(runs_to_its_end(one_forward_one_backward(ranks, micro_batches, interleave)));
    }
  }
}

TEST_CASE("so does any schedule that passes the check") {
  std::mt19937 random{1};
  for (int round = 0; round < 500; ++round) {
    CAPTURE(round);
    CHECK(runs_to_its_end(random_schedule(random)));
  }
}

TEST_CASE("the bubble is one forward and backward for each further rank") {
  for (const int micro_batches : {4, 8, 9, 11, 16}) {
    CAPTURE(micro_batches);
    CHECK(length_of(stint::eager_one_forward_one_backward(4, micro_batches)) ==
          3 * (micro_batches + 3));
    for (int interleave = 1; interleave <= 3; ++interleave) {
      CHECK(length_of(one_forward_one_backward(4, micro_batches, interleave)) ==
            3 * (interleave * micro_batches + 3));
    }
  }
}

TEST_CASE("a rank's memory does not grow with the micro-batches") {
  for (int rank = 0; rank < 4; ++rank) {
    CAPTURE(rank);
    const auto plan_of = [&](const pipeline_schedule& schedule, bool with_backward = true) {
      return stint::detail::plan_pass(schedule, rank, with_backward);
    };
    CHECK(plan_of(one_forward_one_backward(4, 400)).slots == 4 - rank);
    CHECK(plan_of(stint::eager_one_forward_one_backward(4, 400)).slots == 7 - 2 * rank);
    CHECK(plan_of(one_forward_one_backward(4, 400, 2)).slots == 11 - 2 * rank);
    for (int interleave = 1; interleave <= 3; ++interleave) {
      const auto schedule = one_forward_one_backward(4, 400, interleave);
      const auto training = plan_of(schedule);
      CHECK(training.buffers <= static_cast<std::size_t>(training.slots) + 5);
      CHECK(plan_of(schedule, false).buffers <= 5);
    }
  }
}

TEST_CASE("a wrong schedule is refused, with the actions that are at fault") {
  const auto good = one_forward_one_backward(2, 2);
  const auto check_after = [&](const std::function<void(pipeline_schedule&)>& change) {
    auto changed = good;
    change(changed);
    stint::check_schedule(changed);
  };
  CHECK_NOTHROW(stint::check_schedule(good));
  CHECK_FAILS(config_error, "has the backward of micro-batch 1 on stage 1 0 times",
              check_after([](auto& each) { each.ranks[1].pop_back(); }));
  CHECK_FAILS(config_error, "has the forward of micro-batch 0 on stage 0 2 times",
              check_after([](auto& each) { each.ranks[0].push_back({forward, 0, 0}); }));
  CHECK_FAILS(config_error, "puts stage 1 on ranks 0 and 1",
              check_after([](auto& each) { each.ranks[0][0].stage = 1; }));
  CHECK_FAILS(config_error, "gives rank 1 the forward of micro-batch -1 on stage 1",
              check_after([](auto& each) { each.ranks[1][0].micro_batch = -1; }));
  CHECK_FAILS(config_error,
              "on rank 1, the backward of micro-batch 0 on stage 1 waits for the forward of "
              "micro-batch 0 on stage 1",
              check_after([](auto& each) { std::swap(each.ranks[1][0], each.ranks[1][1]); }));
  CHECK_FAILS(config_error,
              "deadlock: on rank 0, the backward of micro-batch 0 on stage 0 waits for the "
              "backward of micro-batch 0 on stage 1; on rank 1, the forward of micro-batch 1 on "
              "stage 1 waits for the forward of micro-batch 1 on stage 0",
              check_after([](auto& each) {
                for (auto& actions : each.ranks) std::swap(actions[1], actions[2]);
              }));
  CHECK_FAILS(config_error, "0 stages", stint::check_schedule({}));
  CHECK_FAILS(config_error, "0 micro-batches", one_forward_one_backward(2, 0));
  CHECK_FAILS(config_error, "at least one rank", one_forward_one_backward(-2, 1, -1));
  CHECK_FAILS(config_error, "at most 1000000", one_forward_one_backward(1 << 30, 1 << 30, 1 << 30));
}

TEST_SUITE_END();
