#pragma once

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <fstream>
#include <optional>
#include <stint/data/data_loader.hpp>
#include <stint/stint.hpp>
#include <thread>
#include <tuple>

#include "adamw.hpp"
#include "corpus.hpp"
#include "exact_sums.hpp"
#include "gradient_norm.hpp"
#include "job_options.hpp"
#include "partition.hpp"
#include "placement.hpp"
#include "pretrained.hpp"
#include "progress.hpp"
#include "settings.hpp"

namespace gpt {

template <class Engine>
class trainer {
  using communicator = typename Engine::communicator;
  using generation = stint::generation<communicator>;
  using samples = std::span<const std::uint64_t>;

 public:
  explicit trainer(const settings& given)
      : settings_{given},
        text_{given.data, given.data_format, given.shape},
        loader_{text_.training(), given.seed},
        options_{job_options(given, text_.training().identity())},
        engine_{options_.local_rank},
        model_{
            engine_, given.shape, {.ranks = given.tensor_ranks, .adds_in_rank_order = given.exact}},
        optimizer_{engine_, model_, given.training, /*copies_weights=*/given.zero} {
    for (const auto& each : model_.parameters()) {
      gradients_.emplace_back(std::span{each.gradient, each.count});
    }
    if (given.exact) exact_.emplace(engine_, model_);
    optimizer_.add_counter_to(state_);
    loader_.add_to(state_);
    options_.peak_flops = engine_.peak_flops();
  }

  trainer(const trainer&) = delete;
  trainer& operator=(const trainer&) = delete;

  ~trainer() try { stream().synchronize(); } catch (const std::exception&) {
    return;  // A stream that has failed no longer uses the model.
  }

  void run() {
    stint::job<communicator> job{options_, engine_.device()};
    bool prints = false;
    std::string sample;
    job.run([&](generation& gen) {
      train(gen);
      prints = gen.is_coordinator();
      if (!is_split() || gen.is_preempted()) return;
      const auto section = gen.section("sampling", std::chrono::hours{1});
      sample = generate();  // It takes a tensor group, so it cannot wait.
    });
    if (prints && settings_.sample_bytes > 0) print(is_split() ? sample : generate());
  }

 private:
  static constexpr std::size_t validation_windows = 2048;

  std::size_t validation_batch() const {
    return std::clamp<std::size_t>(1024 / settings_.shape.context, 1, 16);
  }

  auto& stream() { return engine_.stream(); }
  bool is_split() const { return settings_.tensor_ranks > 1; }

  double tokens_per_step() const {
    return double(settings_.batch) * double(settings_.shape.context);
  }
  double flops_per_step() const { return tokens_per_step() * model_.flops_per_token(); }

  void train(generation& gen) {
    const int ranks = gen.mesh().size();
    reshard(gen);
    gen.restore(state_, [&] { initialise(gen); });
    gather_weights(gen);
    stint::reducer reducer{gen.group("data"), gradients_, Engine::bucket_bytes};
    const auto steps = settings_.training.steps;
    const auto every = settings_.validate_every;
    progress display{
        {steps, tokens_per_step(), flops_per_step(), options_.peak_flops * ranks, ranks},
        gen.step()};
    while (gen.steps_remain(steps)) {
      const float loss = step(gen, reducer);
      if (gen.is_coordinator()) display.show(gen.step(), loss);
      if (every > 0 && gen.step() % every == 0 && gen.step() < steps && !gen.is_stopping())
        validate(gen);
    }
    if (gen.is_preempted()) return;
    validate(gen);
    if (!settings_.logits_file.empty()) write_logits(gen);
  }

  void reshard(generation& gen) {
    const auto data = gen.mesh().along("data");
    const auto share = static_cast<std::size_t>((settings_.batch - 1) / data.count + 1);
    model_.reserve(exact_ ? 1 : std::max(validation_batch(), share));
    if (is_split()) model_.join(gen.group("tensor"));
    if (settings_.zero) partition_ = partition{model_.values().size(), data};
    placement_.move_to(partition_.mine(), tensor_rank(gen));
  }

  stint::position tensor_rank(const generation& gen) const {
    return is_split() ? gen.mesh().along("tensor") : stint::position{};
  }

  void initialise(const generation& gen) {
    if (settings_.init_from.empty()) {
      model_.initialise(settings_.seed);
    } else {
      pretrained{settings_.init_from}.load(model_, tensor_rank(gen), engine_);
    }
    optimizer_.initialise();
    stream().synchronize();
  }

  /// Under ZeRO the model's weights are no part of the state, so a fault here spoils nothing.
  void gather_weights(generation& gen) {
    optimizer_.publish_weights();
    partition_.gather(model_.values(), gen.group("data"), stream());
    model_.refresh_operands();
  }

  /// The state is worth more than half an hour of waiting for the data's store.
  template <class Read>
  static batch patiently(generation& gen, Read read) {
    constexpr std::chrono::minutes limit{30};
    const auto begun = std::chrono::steady_clock::now();
    stint::registration section;
    for (bool is_first = true;; is_first = false) try {
        return read();
      } catch (const stint::storage_error& problem) {
        if (std::chrono::steady_clock::now() - begun > limit) throw;
        if (is_first) section = gen.section("waiting for data", limit);
        if (is_first) fmt::print(stderr, "waiting for data: {}\n", problem.what());
        gen.steps_remain(0);  // It throws if the generation has ended.
        std::this_thread::sleep_for(std::chrono::seconds{1});
      }
  }

  float step(generation& gen, stint::reducer<communicator>& reducer) {
    const auto mine = patiently(gen, [&] {
      return text_.as_batch(loader_.next(settings_.batch, gen.mesh().along("data")));
    });
    const auto number = gen.step();
    if (const auto every = settings_.cross_check_every; every > 0 && number % every == 0) {
      cross_check(gen, number / every);
    }
    const auto is_finite = [&](stint::position share) {
      return stint::is_finite(norm_alone(gen, share));
    };
    auto [loss, norm] = find_loss_and_norm(gen, mine, reducer);
    while (!stint::is_finite(norm) && gen.blame_non_finite(gen.mesh().along("data"), is_finite)) {
      std::tie(loss, norm) = find_loss_and_norm(gen, mine, reducer);
    }
    const bool updated =
        gen.commit(stream(), [&, clipped_by = norm] { optimizer_.update(number, clipped_by); },
                   {.loss = loss,
                    .flops = flops_per_step(),
                    .skip = !stint::is_finite(norm),
                    .work = static_cast<std::int64_t>(mine.sequences())});
    if (updated && settings_.zero) gather_weights(gen);
    if (!updated && gen.is_coordinator()) {
      fmt::print("step {:>5}  skipped: its gradient overflowed or is not finite\n", gen.step());
    }
    return loss;
  }

  std::pair<float, float> find_loss_and_norm(generation& gen, const batch& mine,
                                             stint::reducer<communicator>& reducer) {
    clear_totals();
    exact_ ? find_exact_gradient(gen, mine) : find_gradient(gen, mine, reducer);
    sum_loss(gen);
    find_norm(gen);
    const auto totals = totals_.read(stream());
    return {totals[loss_slot] / tokens_per_step(), std::sqrt(totals[norm_slot])};
  }

  /// All replicas compute one sequence of this step's batch, each time another.
  void cross_check(generation& gen, std::int64_t turn) {
    const auto sequences = static_cast<int>(settings_.batch);
    norm_alone(gen, {static_cast<int>(turn % sequences), sequences});
    gen.cross_check(model_.gradients(), stream());
  }

  /// Computes the gradient of any share of this step's batch without the other replicas.
  float norm_alone(generation& gen, stint::position share) {
    const auto text = patiently(
        gen, [&] { return text_.as_batch(text_.training().read(loader_.dealt_to(share))); });
    const stretch all{0, model_.values().size()};
    clear_totals();
    if (exact_) {
      add_exactly(text);
      exact_->decode_gradient(all);
    } else {
      model_.forward(text, totals_.data() + loss_slot, static_cast<float>(1 / tokens_per_step()));
      model_.backward([](std::size_t /*index*/) {});
    }
    norm_.find_parts(all, tensor_rank(gen).index);
    norm_.add_parts_to(totals_.data() + norm_slot);
    if (is_split()) gen.group("tensor").wait();
    return static_cast<float>(std::sqrt(totals_.read(stream())[norm_slot]));
  }

  void add_exactly(const batch& text) {
    exact_->clear(settings_.batch);
    for (std::size_t i = 0; i < text.sequences(); ++i) {
      exact_->add_loss_and_gradient(text.sequence(i));
    }
  }

  void find_gradient(generation& gen, const batch& mine, stint::reducer<communicator>& reducer) {
    // Each rank divides by the global batch, so the sums are means however the batch is shared.
    const auto weight = static_cast<float>(1 / tokens_per_step());
    model_.forward(mine, totals_.data() + loss_slot, weight);
    if (partition_.is_divided()) {
      model_.backward([](std::size_t /*index*/) {});
      partition_.reduce(model_.gradients(), gen.group("data"), stream());
    } else {
      model_.backward([&](std::size_t index) { reducer.ready(index, stream()); });
      reducer.finish(stream());
    }
  }

  void find_exact_gradient(generation& gen, const batch& mine) {
    add_exactly(mine);
    partition_.reduce(exact_->gradient(), gen.group("data"), stream());
    exact_->decode_gradient(partition_.mine());
  }

  void sum_loss(generation& gen) {
    gen.group("data").all_reduce(exact_ ? exact_->loss() : totals_.view().slice(loss_slot, 1),
                                 stream());
    if (exact_) exact_->decode_loss(totals_.data() + loss_slot);
  }

  void find_norm(generation& gen) {
    const auto parts = norm_.find_parts(partition_.mine(), tensor_rank(gen).index);
    if (partition_.is_divided()) gen.group("data").all_reduce(parts, stream());
    if (is_split()) gen.group("tensor").all_reduce(parts, stream());
    norm_.add_parts_to(totals_.data() + norm_slot);
  }

  /// No vote follows, so a rank waits for each group before it passes results on to the other.
  void validate(generation& gen) {
    const auto section = gen.section("validation", std::chrono::hours{1});
    const auto windows = text_.validation_samples(validation_windows);
    const auto [begin, end] = gen.mesh().along("data").share_of(std::ssize(windows));
    gen.group("data").wait();
    clear_totals();
    if (exact_) exact_->clear(std::ssize(windows));
    for (samples left{windows.begin() + begin, windows.begin() + end}; !left.empty();) {
      const auto count = exact_ ? 1 : std::min(validation_batch(), left.size());
      const auto text = patiently(gen, [&] { return text_.read(left.first(count)); });
      exact_ ? exact_->add_loss(text) : model_.forward(text, totals_.data() + loss_slot);
      left = left.subspan(count);
    }
    if (is_split()) gen.group("tensor").wait();
    sum_loss(gen);
    gen.group("data").wait();
    const double loss =
        totals_.read(stream())[loss_slot] / double(windows.size() * settings_.shape.context);
    gen.record("validation", {{"step", gen.step()}, {"loss", loss}});
    if (gen.is_coordinator()) fmt::print("step {:>5}  validation loss {:.4f}\n", gen.step(), loss);
    std::fflush(stdout);
  }

  void write_logits(generation& gen) {
    const auto section = gen.section("logits", std::chrono::hours{1});
    model_.forward(text_.read(text_.validation_samples(1)), totals_.data() + loss_slot);
    const auto logits = model_.logits();
    if (!gen.is_coordinator()) return;
    std::ofstream file{settings_.logits_file, std::ios::binary};
    file.write(reinterpret_cast<const char*>(logits.data()), std::ssize(logits) * 4);
    if (!file.flush()) throw stint::config_error{"cannot write " + settings_.logits_file};
  }

  void clear_totals() {
    totals_.write(stream(), [](std::span<double> all) { std::ranges::fill(all, 0); });
  }

  std::string generate() { return model_.generate("\n", settings_.sample_bytes, settings_.seed); }

  /// A young model writes any byte, so only ASCII that is safe on a terminal is shown.
  static void print(std::string text) {
    std::ranges::replace_if(text, [](char c) { return c != '\n' && (c < ' ' || c > '~'); }, '?');
    fmt::print("\n--- generated text ---{}\n----------------------\n", text);
  }

  static constexpr std::size_t loss_slot = 0;
  static constexpr std::size_t norm_slot = 1;

  settings settings_;
  corpus text_;
  stint::data_loader loader_;
  stint::options options_;
  Engine engine_;
  model<Engine> model_;
  adamw<Engine> optimizer_;
  gradient_norm<Engine> norm_{engine_, model_};
  std::optional<exact_sums<Engine>> exact_;
  partition partition_{model_.values().size()};
  mirrored<typename Engine::device_type, double> totals_{engine_.device(), 2};
  std::vector<stint::view> gradients_;
  stint::state state_;
  placement<Engine> placement_{state_, model_, optimizer_, settings_.zero};
};

}  // namespace gpt
