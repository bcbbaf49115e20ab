// Trains a GPT-2, or a mixture of experts, on ranks that may fail, leave and join. Read it from the
// top: `run` holds the job, `train` the loop, `step` one update, and `validate` the evaluation.
#pragma once

#include <stint/stint.hpp>

#include "gpt/corpus.hpp"
#include "gpt/features/corruption_checks.hpp"
#include "gpt/features/pretrained.hpp"
#include "gpt/output.hpp"
#include "gpt/parallel_model.hpp"
#include "gpt/settings.hpp"

namespace gpt {

/// One process's part of the run. `Engine` does the arithmetic: `cpu_engine` or `cuda_engine`.
template <class Engine>
class trainer {
  using communicator = typename Engine::communicator;
  using generation = stint::generation<communicator>;

 public:
  explicit trainer(settings given) : settings_{std::move(given)} {
    // The state is what stint saves and restores. `parameters_` adds the weights and the moments.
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
    job.run([&](generation& gen) { train(gen); });
    if (!sample_.empty()) print_sample(sample_);
  }

 private:
  void train(generation& gen) {
    // Divide the model among this generation's ranks.
    parallel_model<Engine> network{gen, settings_.layout, settings_.batch, model_, parameters_};

    // Fetch the newest state from a peer, a snapshot or a checkpoint, or else start afresh.
    gen.restore(state_, [&] {
      if (settings_.init_from.empty()) return network.initialise(settings_.seed);
      pretrained{settings_.init_from}.load(parameters_, engine_);
    });

    const int ranks = gen.mesh().size();
    progress display{settings_, flops_per_step_, options_.peak_flops, ranks, gen.step()};
    const auto steps = settings_.training.steps;
    while (gen.steps_remain(steps)) {
      const float loss = step(gen, network);
      if (gen.is_coordinator()) display.show(gen.step(), loss);
      const bool is_last = gen.step() == steps || gen.is_stopping();
      if (is_due(gen.step(), settings_.validate_every) && !is_last) validate(gen, network);
    }
    if (gen.is_preempted()) return;  // The time that is left goes to the checkpoint.
    validate(gen, network);
    if (!settings_.logits_file.empty()) write_logits(gen, network, corpus_, settings_.logits_file);
    if (settings_.sample_bytes == 0) return;
    const auto text = generate_text(gen, network, settings_);
    sample_ = gen.is_coordinator() ? text : "";
  }

  /// Updates the weights from one batch, and returns the batch's mean loss.
  float step(generation& gen, parallel_model<Engine>& network) {
    const auto number = gen.step();
    const corruption_checks checks{gen, network, corpus_, settings_};

    // 1. Read this rank's share of the batch.
    const batch mine = corpus_.next_batch(gen, settings_.batch);
    if (is_due(number, settings_.cross_check_every)) checks.cross_check(engine_.stream());

    // Stages 2 and 3 run once more if the gradient is not finite and nothing is found to blame.
    float norm = 0;
    do {
      // 2. Run forward and backward. Weights are gathered, and gradients are summed over the data
      // ranks, while that goes on. Each rank divides by the whole batch's tokens, so the sum is a
      // mean, however unevenly they share the batch.
      loss_.clear(settings_.batch, settings_.shape.context);
      network.forward_backward(mine, settings_.weight_of_token(), loss_);
      loss_.keep_own_term();
      sum_loss(gen);

      // 3. Find the gradient's norm, for clipping. That waits for all that was queued above.
      norm = static_cast<float>(parameters_.gradient_norm(engine_.stream()));
    } while (!stint::is_finite(norm) && checks.blame_non_finite(engine_.stream()));

    // 4. Commit: either every rank updates its shards, or none does. Only the update changes the
    // weights and the moments, so a fault in 1 to 3 leaves those of the last step intact.
    // After a spike of the loss or the norm, stint has the step computed again.
    const auto loss = static_cast<float>(loss_.mean());
    const bool updated =
        gen.commit(engine_.stream(), [&] { optimizer_.update(parameters_, number, norm); },
                   {.loss = loss,
                    .flops = flops_per_step_,
                    .skip = !stint::is_finite(norm),
                    .work = static_cast<std::int64_t>(mine.sequences()),
                    .metrics = {norm},
                    .local_loss = loss_.own_part()});
    if (!updated && gen.is_coordinator()) {
      fmt::print("step {:>5}  skipped: its gradient overflowed or is not finite\n", gen.step());
    }
    return loss;
  }

  /// Logs the mean loss on held-out text, of which each data rank takes a share. No commit follows
  /// that would notice a failed collective, so all are waited for before the result is used.
  void validate(generation& gen, parallel_model<Engine>& network) {
    // The section tells stint that this long pause between steps is not a hang.
    const auto section = gen.section("validation", std::chrono::hours{1});
    const auto windows = corpus_.validation_windows(2048);
    const auto data_rank = gen.mesh().along("data");

    loss_.clear(std::ssize(windows), settings_.shape.context);
    const auto at_once = network.capacity() * std::size_t(data_rank.count);
    for (std::span left{windows}; !left.empty();) {
      const auto count = std::min(at_once, left.size());
      const auto [begin, end] = data_rank.share_of(std::int64_t(count));
      network.forward(corpus_.read(gen, {left.begin() + begin, left.begin() + end}), loss_);
      left = left.subspan(count);
    }
    sum_loss(gen);
    network.wait();

    const double loss = loss_.mean();
    gen.record("validation", {{"step", gen.step()}, {"loss", loss}});
    if (gen.is_coordinator()) fmt::print("step {:>5}  validation loss {:.4f}\n", gen.step(), loss);
    std::fflush(stdout);
  }

  /// Only a pipeline's last stage has a loss, and any rank may be the one that logs it.
  void sum_loss(generation& gen) {
    gen.group("data").all_reduce(loss_.term(), engine_.stream());
    if (settings_.layout.pipeline_ranks > 1)
      gen.group("pipeline").all_reduce(loss_.term(), engine_.stream());
  }

  stint::sharding_options sharding() const {
    stint::sharding_options wanted{.optimizer_state = adamw<Engine>::moments(),
                                   .weight_type = stint::dtype_of<typename Engine::real>};
    if (settings_.layout.exact)
      wanted.exact.emplace(settings_.batch, exact_bound / double(settings_.batch));
    return wanted;
  }

  static bool is_due(std::int64_t step, std::int64_t every) {
    return every > 0 && step % every == 0;
  }

  settings settings_;
  corpus corpus_{settings_};
  stint::options options_ = job_options(settings_, corpus_.identity());
  double flops_per_step_ = settings_.tokens_per_step() * flops_per_token(settings_.shape);
  Engine engine_{options_.local_rank};
  model<Engine> model_{engine_,
                       settings_.shape,
                       {std::size_t(settings_.layout.tensor_ranks), settings_.layout.exact}};
  loss_sum<Engine> loss_{engine_, settings_.layout.exact};
  adamw<Engine> optimizer_{engine_, settings_.training};
  stint::state state_;
  stint::sharded_parameters<communicator> parameters_{state_, sharding(), engine_.device()};
  std::string sample_;
};

}  // namespace gpt
