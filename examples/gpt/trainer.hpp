#pragma once

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <stint/stint.hpp>

#include "adamw.hpp"
#include "corpus.hpp"
#include "progress.hpp"
#include "settings.hpp"

namespace gpt {

template <class Engine>
class trainer {
  using communicator = typename Engine::communicator;
  using generation = stint::generation<communicator>;

 public:
  explicit trainer(const settings& given)
      : settings_{given},
        text_{given.data, given.shape.context},
        engine_{options_.local_rank},
        model_{engine_, given.shape, given.seed},
        optimizer_{engine_, model_, given.training},
        sampler_{text_.training_samples(), given.seed} {
    for (const auto& each : model_.parameters()) {
      state_.add(each.name, std::span{each.value, each.count}, {.shape = each.shape});
      gradients_.emplace_back(std::span{each.gradient, each.count});
    }
    optimizer_.add_to(state_);
    sampler_.add_to(state_);

    options_.checkpoint_every = given.checkpoint_every;
    options_.peak_flops = engine_.peak_flops();
    options_.notices = true;
    options_.fingerprint = {{"--data", text_.identity()},
                            {"--seed", std::to_string(given.seed)},
                            {"--layers", std::to_string(given.shape.layers)},
                            {"--heads", std::to_string(given.shape.heads)},
                            {"--width", std::to_string(given.shape.width)},
                            {"--context", std::to_string(given.shape.context)}};
    options_.live_fingerprint = {{"--steps", std::to_string(given.training.steps)},
                                 {"--batch", std::to_string(given.batch)},
                                 {"--validate-every", std::to_string(given.validate_every)},
                                 {"--device", given.device}};
  }

  trainer(const trainer&) = delete;
  trainer& operator=(const trainer&) = delete;

  ~trainer() try { stream().synchronize(); } catch (const std::exception&) {
    return;  // A stream that has failed no longer uses the model.
  }

  void run() {
    stint::job<communicator> job{options_, engine_.device()};
    bool prints = false;
    job.run([&](generation& gen) {
      train(gen);
      prints = gen.is_coordinator();
    });
    if (prints && settings_.sample_bytes > 0) print_sample();
  }

 private:
  static constexpr std::size_t validation_windows = 2048;
  static constexpr std::size_t validation_batch = 16;

  auto& stream() { return engine_.stream(); }

  double tokens_per_step() const {
    return double(settings_.batch) * double(settings_.shape.context);
  }
  double flops_per_step() const { return tokens_per_step() * model_.flops_per_token(); }

  void train(generation& gen) {
    const int ranks = gen.mesh().size();
    model_.reserve(std::max(validation_batch, std::size_t((settings_.batch - 1) / ranks + 1)));
    gen.restore(state_);
    model_.refresh_operands();
    stint::reducer reducer{gen.group("data"), gradients_, Engine::bucket_bytes};
    const auto steps = settings_.training.steps;
    const auto every = settings_.validate_every;
    progress display{
        {steps, tokens_per_step(), flops_per_step(), options_.peak_flops * ranks, ranks},
        gen.step()};
    while (gen.steps_remain(steps)) {
      const float loss = step(gen, reducer);
      if (gen.is_coordinator()) display.show(gen.step(), loss);
      if (every > 0 && gen.step() % every == 0 && gen.step() < steps) validate(gen);
    }
    validate(gen);
  }

  float step(generation& gen, stint::reducer<communicator>& reducer) {
    // Each rank divides by the global batch, so the sums are means however the batch is shared.
    const auto weight = static_cast<float>(1 / tokens_per_step());
    const auto mine = text_.gather(sampler_.next(settings_.batch, gen.mesh().along("data")));
    clear_totals();
    model_.forward(mine, totals_.data() + loss_slot, weight);
    model_.backward([&](std::size_t index) { reducer.ready(index, stream()); });
    reducer.finish(stream());
    gen.group("data").all_reduce(totals_.view().slice(loss_slot, 1), stream());
    optimizer_.add_squared_norm(totals_.data() + norm_slot);

    const auto totals = totals_.read(stream());
    const auto loss = static_cast<float>(totals[loss_slot]) * weight;
    const auto norm = static_cast<float>(std::sqrt(totals[norm_slot]));
    const auto number = gen.step();
    gen.commit(stream(), [&] { optimizer_.update(number, norm); },
               {.loss = loss, .flops = flops_per_step(), .skip = !stint::is_finite(norm)});
    return loss;
  }

  void validate(generation& gen) {
    const auto samples = text_.validation_samples(validation_windows);
    const auto [begin, end] = gen.mesh().along("data").share_of(std::ssize(samples));
    clear_totals();
    for (std::span left{samples.begin() + begin, samples.begin() + end}; !left.empty();) {
      const auto count = std::min(validation_batch, left.size());
      model_.forward(text_.gather(left.first(count)), totals_.data() + loss_slot);
      left = left.subspan(count);
    }
    gen.group("data").all_reduce(totals_.view(), stream());
    gen.group("data").wait();
    const double loss =
        totals_.read(stream())[loss_slot] / double(samples.size() * settings_.shape.context);
    gen.record("validation", {{"step", gen.step()}, {"loss", loss}});
    if (gen.is_coordinator()) fmt::print("step {:>5}  validation loss {:.4f}\n", gen.step(), loss);
    std::fflush(stdout);
  }

  void clear_totals() {
    totals_.write(stream(), [](std::span<double> all) { std::ranges::fill(all, 0); });
  }

  /// A young model writes any byte, so only ASCII that is safe on a terminal is shown.
  void print_sample() {
    auto text = model_.generate("\n", settings_.sample_bytes, settings_.seed);
    std::ranges::replace_if(text, [](char c) { return c != '\n' && (c < ' ' || c > '~'); }, '?');
    fmt::print("\n--- generated text ---{}\n----------------------\n", text);
  }

  static constexpr std::size_t loss_slot = 0;
  static constexpr std::size_t norm_slot = 1;

  settings settings_;
  stint::options options_ = stint::options::from_environment();
  corpus text_;
  Engine engine_;
  model<Engine> model_;
  adamw<Engine> optimizer_;
  mirrored<typename Engine::device_type, double> totals_{engine_.device(), 2};
  stint::sampler sampler_;
  std::vector<stint::view> gradients_;
  stint::state state_;
};

}  // namespace gpt
