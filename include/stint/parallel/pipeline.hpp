#pragma once

#include <algorithm>
#include <cstddef>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include <stint/comm/collectives.hpp>
#include <stint/comm/communicator.hpp>
#include <stint/core/error.hpp>
#include <stint/core/view.hpp>
#include <stint/parallel/detail/array_queue.hpp>
#include <stint/parallel/detail/element_kernels.hpp>
#include <stint/parallel/detail/ordering.hpp>
#include <stint/parallel/detail/pipeline_plan.hpp>
#include <stint/parallel/detail/record_exchange.hpp>
#include <stint/parallel/detail/scratch_memory.hpp>
#include <stint/parallel/detail/transfer_stream.hpp>
#include <stint/parallel/pipeline_schedule.hpp>

namespace stint {

/// One micro-batch for a stage's forward or backward function. The views are in device memory.
struct stage_work {
  int stage;
  int micro_batch;
  /// Where to keep activations: below `slots()`, and this work's alone from forward to backward.
  int slot;
  /// The stage's input, which stays valid until the backward, or else its output's gradient. Empty
  /// where no stage gives it.
  const_view in;
  /// For the stage's output, or else its input's gradient. Empty where no stage takes it.
  view out;
};

/// Throws `config_error` unless the schedule has each action once, keeps each stage on one rank,
/// and cannot deadlock. It needs no communicator. `pipeline` makes this check itself.
inline void check_schedule(const pipeline_schedule& schedule) {
  detail::plan_pass(schedule, /*rank=*/0, /*with_backward=*/true);
}

/// Runs a schedule over the user's forward and backward functions, and moves the activations and
/// their gradients between the stages on a stream of its own. It lives for one generation.
///
/// The functions queue their work on the stream that `run` was given. On the CPU they may instead
/// both compute on the calling thread. If one throws, the group is aborted.
template <communicator Communicator>
class pipeline {
  using stream = stream_of<Communicator>;
  using event = typename Communicator::device_type::event;

 public:
  using stage_function = std::function<void(const stage_work&)>;

  /// Collective, and blocks. One micro-batch's activations are `elements` of that `type`.
  pipeline(Communicator& group, const pipeline_schedule& schedule, std::size_t elements, dtype type)
      : group_{&group},
        elements_{elements},
        type_{type},
        ready_{group.device()},
        transfers_{group} {
    detail::require_same_on_ranks(group, "pipeline",
                                  std::to_string(elements) + " " + std::string{name_of(type)} +
                                      " elements, " + detail::summary_of(schedule));
    if (std::ssize(schedule.ranks) != group.size()) {
      throw config_error{"the schedule is for " + std::to_string(schedule.ranks.size()) +
                         " ranks, but the pipeline's group has " + std::to_string(group.size())};
    }
    training_ = detail::plan_pass(schedule, group.rank(), /*with_backward=*/true);
    evaluation_ = detail::plan_pass(schedule, group.rank(), /*with_backward=*/false);
    buffers_ = group.device().allocate(std::max(training_.buffers, evaluation_.buffers) * stride());
    while (batch_ends_.size() < std::max(training_.batches.size(), evaluation_.batches.size()))
      batch_ends_.emplace_back(group.device());
  }

  /// The most forwards on this rank that wait for their backwards at one time.
  int slots() const { return training_.slots; }

  /// This rank's stages, in ascending order.
  std::vector<int> stages() const {
    std::vector<int> own;
    for (int stage = 0; stage < std::ssize(training_.ranks_of_stages); ++stage) {
      if (rank_of(stage) == group_->rank()) own.push_back(stage);
    }
    return own;
  }

  /// One pass of training. Later work on `compute`, and so a commit, follows all of it.
  void run(stream& compute, const stage_function& forward, const stage_function& backward) {
    detail::call_hooks::mark(*group_, compute, detail::time_mark::pass_begins);
    run_pass(training_, compute, forward, backward);
    detail::call_hooks::mark(*group_, compute, detail::time_mark::pass_ends);
  }

  /// One pass of the forwards alone, all in slot 0. An input is valid only during its forward.
  void run(stream& compute, const stage_function& forward) {
    run_pass(evaluation_, compute, forward, {});
  }

  /// Copies tied weights from the stage that owns them to the stage that borrows them, before
  /// `run`. Only the borrower's compute waits for the copy. It does nothing on a rank with neither
  /// stage, or with both, where the two stages use the same memory.
  void copy_tied(view weights, int from_stage, int to_stage, stream& compute) {
    const auto peer = peer_in(from_stage, to_stage);
    if (!peer) return;
    transfers_.queue(compute, [&] {
      transfers_.follow(compute);
      if (*peer == rank_of(to_stage)) return group_->send(weights, *peer, transfers_.side());
      group_->receive(weights, *peer, transfers_.side());
      ready_.record(transfers_.side());
    });
  }

  /// Adds the gradient of the borrower, `from_stage`, to that of the owner, after `run`. Later work
  /// on `compute` sees the sum. It does nothing where `copy_tied` does nothing.
  void add_tied(view gradient, int from_stage, int to_stage, stream& compute) {
    const auto peer = peer_in(from_stage, to_stage);
    if (!peer) return;
    const detail::array_op trial{detail::array_op::kind::add, gradient, gradient};
    detail::with_element_kernel<true>(trial, [](auto /*kernel*/) {});  // Refuses other types.
    transfers_.queue(compute, [&] {
      if (*peer == rank_of(to_stage)) {
        transfers_.follow(compute);
        group_->send(gradient, *peer, transfers_.side());
      } else {
        add_from(*peer, gradient, compute);
      }
      ready_.record(transfers_.side());
      detail::hold_back(*group_, compute, ready_);
    });
  }

 private:
  using plan = detail::pipeline_plan;

  std::size_t stride() const {
    constexpr std::size_t alignment = 256;
    return (elements_ * size_of(type_) + alignment - 1) / alignment * alignment;
  }

  view buffer_at(std::optional<plan::buffer_index> index) const {
    if (!index) return {nullptr, 0, type_};
    return {buffers_.get() + *index * stride(), elements_, type_};
  }

  int rank_of(int stage) const {
    const auto& ranks = training_.ranks_of_stages;
    if (stage >= 0 && stage < std::ssize(ranks)) return ranks[static_cast<std::size_t>(stage)];
    throw config_error{"there is no stage " + std::to_string(stage) + " in a pipeline of " +
                       std::to_string(ranks.size())};
  }

  /// The rank of the other stage, if this rank has just one of the two.
  std::optional<int> peer_in(int one_stage, int other_stage) const {
    const int one = rank_of(one_stage);
    const int other = rank_of(other_stage);
    if ((one == group_->rank()) == (other == group_->rank())) return std::nullopt;
    return one == group_->rank() ? other : one;
  }

  void run_pass(const plan& pass, stream& compute, const stage_function& forward,
                const stage_function& backward) {
    transfers_.queue(compute, [&] {
      std::size_t queued = 0;
      const auto queue_batches = [&](std::size_t end) {
        for (; queued < end; ++queued) queue_batch(pass, queued, compute);
      };
      detail::hold_back(*group_, compute, ready_);
      for (const auto& [action, batches_before, awaited, slot, in, out] : pass.steps) {
        queue_batches(batches_before);
        if (awaited) detail::hold_back(*group_, compute, batch_ends_[*awaited]);
        const auto& function = action.what == pipeline_action::kind::forward ? forward : backward;
        function({action.stage, action.micro_batch, slot, buffer_at(in), buffer_at(out)});
      }
      queue_batches(pass.batches.size());
      ready_.record(transfers_.side());
      transfers_.join(compute);
    });
  }

  void queue_batch(const plan& pass, std::size_t index, stream& compute) {
    sends_.clear();
    receives_.clear();
    for (const auto [peer, buffer] : pass.batches[index].sends)
      sends_.push_back({buffer_at(buffer), peer});
    for (const auto [peer, buffer] : pass.batches[index].receives)
      receives_.push_back({buffer_at(buffer), peer});
    transfers_.follow(compute);
    group_->send_receive(sends_, receives_, transfers_.side());
    batch_ends_[index].record(transfers_.side());
  }

  /// The receive does not wait for the owner's last backward, but the addition does.
  void add_from(int borrower, view gradient, stream& compute) {
    auto& side = transfers_.side();
    if (!borrowers_gradient_.fits(gradient.bytes())) side.synchronize();
    borrowers_gradient_.reserve(
        gradient.bytes(), [&](std::size_t bytes) { return group_->device().allocate(bytes); });
    const view theirs{borrowers_gradient_.data(), gradient.count(), gradient.type()};
    group_->receive(theirs, borrower, side);
    transfers_.follow(compute);
    detail::enqueue({detail::array_op::kind::add, theirs, gradient}, group_->device(), side);
  }

  Communicator* group_;
  std::size_t elements_;
  dtype type_;
  plan training_;
  plan evaluation_;
  std::shared_ptr<std::byte> buffers_;
  detail::scratch_memory borrowers_gradient_;
  std::vector<outgoing> sends_;
  std::vector<incoming> receives_;
  std::vector<event> batch_ends_;
  event ready_;  ///< The last pass has left the buffers, and borrowed weights are here.
  detail::transfer_stream<Communicator> transfers_;
};

}  // namespace stint
