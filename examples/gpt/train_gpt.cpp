#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <stint/stint.hpp>

#include "corpus.hpp"
#include "progress.hpp"
#include "settings.hpp"

namespace gpt {
namespace {

using generation = stint::generation<stint::host>;

class trainer {
 public:
  explicit trainer(const settings& given)
      : settings_{given},
        text_{given.data, given.shape.context},
        model_{given.shape, given.seed},
        optimizer_{model_, given.training},
        sampler_{text_.training_samples(), given.seed} {
    for (const auto& each : model_.tensors()) {
      state_.add(each.name, each.value, {.shape = each.shape});
      gradients_.emplace_back(each.gradient);
    }
    optimizer_.add_to(state_);
    sampler_.add_to(state_);
  }

  stint::options job_options() const {
    auto options = stint::options::from_environment();
    options.checkpoint_every = settings_.checkpoint_every;
    options.peak_flops = peak_flops_;
    options.notices = true;
    options.fingerprint = {{"--data", text_.identity()},
                           {"--seed", std::to_string(settings_.seed)},
                           {"--layers", std::to_string(settings_.shape.layers)},
                           {"--heads", std::to_string(settings_.shape.heads)},
                           {"--width", std::to_string(settings_.shape.width)},
                           {"--context", std::to_string(settings_.shape.context)}};
    options.live_fingerprint = {{"--steps", std::to_string(settings_.training.steps)},
                                {"--batch", std::to_string(settings_.batch)},
                                {"--validate-every", std::to_string(settings_.validate_every)}};
    return options;
  }

  void train(generation& gen) {
    gen.restore(state_);
    stint::reducer reducer{gen.group("data"), gradients_, bucket_bytes};
    const auto steps = settings_.training.steps;
    const auto every = settings_.validate_every;
    const int ranks = gen.mesh().size();
    progress display{{steps, tokens_per_step(), flops_per_step(), peak_flops_ * ranks, ranks},
                     gen.step()};
    while (gen.steps_remain(steps)) {
      const float loss = step(gen, reducer);
      if (gen.is_coordinator()) display.show(gen.step(), loss);
      if (every > 0 && gen.step() % every == 0 && gen.step() < steps) validate(gen);
    }
    validate(gen);
    gen.finish();
    if (gen.is_coordinator() && settings_.sample_bytes > 0) print_sample();
  }

 private:
  static constexpr std::size_t bucket_bytes = std::size_t{1} << 20U;
  static constexpr std::size_t validation_windows = 2048;
  static constexpr std::size_t validation_batch = 16;

  double tokens_per_step() const {
    return double(settings_.batch) * double(settings_.shape.context);
  }
  double flops_per_step() const { return tokens_per_step() * model_.flops_per_token(); }

  float step(generation& gen, stint::reducer<stint::host>& reducer) {
    // Each rank divides by the global batch, so the sums are means however the batch is shared.
    const auto weight = static_cast<float>(1 / tokens_per_step());
    const auto mine = text_.gather(sampler_.next(settings_.batch, gen.mesh().along("data")));
    std::array loss{static_cast<float>(model_.loss(mine, weight)) * weight};
    model_.backward(mine, [&](std::size_t index) { reducer.ready(index, stream_); });
    reducer.finish(stream_);
    gen.group("data").all_reduce(loss, stream_);
    stream_.synchronize();

    const float norm = optimizer_.gradient_norm();
    const auto number = gen.step();
    gen.commit(stream_, [&] { optimizer_.update(number, norm); },
               {.loss = loss[0], .flops = flops_per_step(), .skip = !stint::is_finite(norm)});
    return loss[0];
  }

  void validate(generation& gen) {
    const auto samples = text_.validation_samples(validation_windows);
    const auto [begin, end] = gen.mesh().along("data").share_of(std::ssize(samples));
    std::array<double, 1> total{};
    for (std::span left{samples.begin() + begin, samples.begin() + end}; !left.empty();) {
      const auto count = std::min(validation_batch, left.size());
      total[0] += model_.loss(text_.gather(left.first(count)));
      left = left.subspan(count);
    }
    gen.group("data").all_reduce(total, stream_);
    gen.group("data").wait();
    const double loss = total[0] / double(samples.size() * settings_.shape.context);
    gen.record("validation", {{"step", gen.step()}, {"loss", loss}});
    if (gen.is_coordinator()) fmt::print("step {:>5}  validation loss {:.4f}\n", gen.step(), loss);
    std::fflush(stdout);
  }

  /// A young model writes any byte, so only ASCII that is safe on a terminal is shown.
  void print_sample() {
    auto text = model_.generate("\n", settings_.sample_bytes, settings_.seed);
    std::ranges::replace_if(text, [](char c) { return c != '\n' && (c < ' ' || c > '~'); }, '?');
    fmt::print("\n--- generated text ---{}\n----------------------\n", text);
  }

  settings settings_;
  corpus text_;
  double peak_flops_ = measure_gemm_peak();
  model model_;
  adamw optimizer_;
  stint::sampler sampler_;
  std::vector<stint::view> gradients_;
  stint::state state_;
  stint::cpu::stream stream_;
};

}  // namespace
}  // namespace gpt

int main(int argc, char** argv) {
  return stint::guarded_main([&] {
    const auto settings = gpt::read_settings(argc, argv);
    if (!settings) return;
    gpt::trainer trainer{*settings};
    stint::job<stint::host> job{trainer.job_options()};
    while (auto gen = job.join()) try {
        trainer.train(*gen);
      } catch (const stint::regroup&) {  // NOLINT(bugprone-empty-catch): join again.
      }
  });
}
