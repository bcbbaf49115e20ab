// Trains a GPT-2 on ranks that may fail, leave and join. Read it from the top: `run` holds the job,
// `train` the loop, `step` one update, and `validate` the evaluation.
#pragma once

#include <stint/stint.hpp>

#include "gpt/batch_sums.hpp"
#include "gpt/corpus.hpp"
#include "gpt/features/corruption_checks.hpp"
#include "gpt/features/pretrained.hpp"
#include "gpt/output.hpp"
#include "gpt/placement.hpp"
#include "gpt/settings.hpp"

namespace gpt {

/// One process's part of the run. `Engine` does the arithmetic: `cpu_engine` or `cuda_engine`.
template <class Engine>
class trainer {
  using communicator = typename Engine::communicator;
  using generation = stint::generation<communicator>;

 public:
  explicit trainer(settings given) : settings_{std::move(given)} {
    // The state is what stint saves and restores. `train` adds the weights and the moments.
    optimizer_.add_counter_to(state_);
    corpus_.add_cursor_to(state_);
    options_.peak_flops = engine_.peak_flops();
  }

  /// Waits for queued work, which may still use the members.
  ~trainer() try { engine_.stream().synchronize(); } catch (const std::exception&) {
    return;  // A stream that has failed runs no more work.
  }

  /// Trains to the last step. A generation is one set of ranks: when a rank fails or joins, a call
  /// to stint throws, and `job.run` calls the lambda again with the next generation.
  void run() {
    stint::job<communicator> job{options_, engine_.device()};
    text_sample sample{model_, settings_};
    job.run([&](generation& gen) {
      train(gen);
      sample.prepare(gen);
    });
    sample.print();
  }

 private:
  void train(generation& gen) {
    // Divide the work among this generation's ranks.
    auto& data_group = gen.group("data");
    const auto data_rank = gen.mesh().along("data");
    const auto share = static_cast<std::size_t>((settings_.batch - 1) / data_rank.count + 1);
    sums_->reserve(std::max(share, validation_batch()));
    if (settings_.tensor_ranks > 1) model_.join(gen.group("tensor"));
    if (settings_.zero) partition_ = partition{model_.values().size(), data_rank};
    placement_.move_to(partition_.mine());

    // Fetch the newest state from a peer, a snapshot or a checkpoint, or else start afresh.
    gen.restore(state_, [&] { initialise(); });
    if (settings_.zero) gather_weights(data_group, partition_, optimizer_, model_);
    model_.refresh_operands();

    stint::reducer reducer{data_group, model_.gradient_views(), Engine::bucket_bytes};
    const int ranks = gen.mesh().size();
    progress display{settings_, flops_per_step(), options_.peak_flops, ranks, gen.step()};
    const auto steps = settings_.training.steps;
    while (gen.steps_remain(steps)) {
      const float loss = step(gen, reducer);
      if (gen.is_coordinator()) display.show(gen.step(), loss);
      const bool is_last = gen.step() == steps || gen.is_stopping();
      if (is_due(gen.step(), settings_.validate_every) && !is_last) validate(gen);
    }
    if (gen.is_preempted()) return;  // The time that is left goes to the checkpoint.
    validate(gen);
    if (!settings_.logits_file.empty()) write_logits(gen, model_, corpus_, settings_.logits_file);
  }

  /// Updates the weights from one batch, and returns the batch's mean loss.
  float step(generation& gen, stint::reducer<communicator>& reducer) {
    auto& data_group = gen.group("data");
    const auto number = gen.step();

    // 1. Read this rank's share of the batch.
    const batch mine = corpus_.next_batch(gen, settings_.batch);
    if (is_due(number, settings_.cross_check_every)) checks_.cross_check(gen);

    // Stages 2 to 4 run once more if the gradient is not finite and nothing is found to blame.
    loss_and_norm totals;
    do {
      // 2. Run forward and backward. The reducer starts to send gradients while backward goes on.
      sums_->clear(settings_.batch);
      sums_->forward_backward(mine, &reducer);

      // 3. Sum the gradient and the loss over the data ranks.
      sums_->reduce_gradient(data_group, reducer);
      data_group.all_reduce(sums_->loss(), engine_.stream());

      // 4. Find the gradient's norm, for clipping. `read` waits for all that was queued above.
      sums_->reduce_norm(data_group);
      totals = sums_->read();
    } while (!stint::is_finite(totals.norm) && checks_.blame_non_finite(gen));

    // 5. Commit: either every rank updates its weights, or none does. Only the update changes the
    // weights and the moments, so a fault in 1 to 4 leaves those of the last step intact.
    const auto loss = static_cast<float>(totals.loss);
    const bool updated =
        gen.commit(engine_.stream(), [&] { optimizer_.update(number, totals.norm); },
                   {.loss = loss,
                    .flops = flops_per_step(),
                    .skip = !stint::is_finite(totals.norm),
                    .work = static_cast<std::int64_t>(mine.sequences())});

    // Under ZeRO each rank has updated only its own range of the weights, and needs the others.
    if (updated && settings_.zero) gather_weights(data_group, partition_, optimizer_, model_);
    if (!updated && gen.is_coordinator()) {
      fmt::print("step {:>5}  skipped: its gradient overflowed or is not finite\n", gen.step());
    }
    return loss;
  }

  /// Logs the mean loss on held-out text, of which each data rank takes a share. No commit follows
  /// that would notice a failed collective, so each group is waited for before its result is used.
  void validate(generation& gen) {
    // The section tells stint that this long pause between steps is not a hang.
    const auto section = gen.section("validation", std::chrono::hours{1});
    auto& data_group = gen.group("data");
    const auto windows = corpus_.validation_windows(2048);
    const auto [begin, end] = gen.mesh().along("data").share_of(std::ssize(windows));
    data_group.wait();

    sums_->clear(std::ssize(windows));
    for (std::span left{windows.begin() + begin, windows.begin() + end}; !left.empty();) {
      const auto count = std::min(validation_batch(), left.size());
      sums_->forward(corpus_.read(gen, left.first(count)));
      left = left.subspan(count);
    }
    model_.wait_for_tensor_group();
    data_group.all_reduce(sums_->loss(), engine_.stream());
    data_group.wait();

    const double loss = sums_->read().loss;
    gen.record("validation", {{"step", gen.step()}, {"loss", loss}});
    if (gen.is_coordinator()) fmt::print("step {:>5}  validation loss {:.4f}\n", gen.step(), loss);
    std::fflush(stdout);
  }

  /// Sets the state of step 0: random or pretrained weights, and no momentum.
  void initialise() {
    if (settings_.init_from.empty()) {
      model_.initialise(settings_.seed);
    } else {
      pretrained{settings_.init_from}.load(model_, engine_);
    }
    optimizer_.initialise();
    engine_.stream().synchronize();
  }

  static bool is_due(std::int64_t step, std::int64_t every) {
    return every > 0 && step % every == 0;
  }
  double flops_per_step() const { return settings_.tokens_per_step() * model_.flops_per_token(); }
  std::size_t validation_batch() const {
    return std::clamp<std::size_t>(1024 / settings_.shape.context, 1, 16);
  }

  settings settings_;
  corpus corpus_{settings_};
  stint::options options_ = job_options(settings_, corpus_.identity());
  Engine engine_{options_.local_rank};
  model<Engine> model_{engine_, settings_.shape, {settings_.tensor_ranks, settings_.exact}};
  adamw<Engine> optimizer_{engine_, model_, settings_.training, /*copies_weights=*/settings_.zero};
  partition partition_{model_.values().size()};
  std::unique_ptr<batch_sums<Engine>> sums_ =
      settings_.exact ? make_exact_sums(engine_, model_, partition_)
                      : std::make_unique<batch_sums<Engine>>(engine_, model_, partition_);
  corruption_checks<Engine> checks_{settings_, corpus_, model_, *sums_};
  stint::state state_;
  placement<Engine> placement_{state_, model_, optimizer_, settings_.zero};
};

}  // namespace gpt
