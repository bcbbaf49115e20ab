// Three pipeline stages by any number of data replicas learn to mirror a vector, with the 1F1B
// schedule. The argument is the number of steps.
//
//   stint run -n 6 --run-dir runs/pipeline -- pipeline 2000
#include <iostream>
#include <optional>
#include <span>
#include <stint/parallel/pipeline.hpp>
#include <stint/stint.hpp>
#include <string>
#include <vector>

#include "stage.hpp"

namespace {

using generation = stint::generation<stint::host>;

constexpr int stages = 3;
constexpr int micro_batches = 4;
constexpr std::int64_t batch = 64;
constexpr float learning_rate = 0.05F;

row features_of(std::uint64_t sample) {
  row features{};
  for (std::size_t i = 0; i < width; ++i)
    features[i] = std::sin(static_cast<float>(sample * (i + 1) % 1009));
  return features;
}

/// What a rank holds for as long as it keeps its place in the pipeline.
class worker {
 public:
  explicit worker(int place) : place_{place}, layer_{static_cast<unsigned>(place)} {
    state_.add("stage" + std::to_string(place) + ".weight", layer_.weights,
               {.shape = {width, width}, .split_over = {"pipeline"}});
    sampler_.add_to(state_);
  }

  int place() const { return place_; }

  void train(generation& gen, std::int64_t steps) {
    gen.restore(state_, [&] { layer_.weights = stage{static_cast<unsigned>(place_)}.weights; });
    const auto replica = gen.mesh().along("data");
    const auto most_rows =
        static_cast<std::size_t>((batch - 1) / replica.count / micro_batches + 1);
    stint::pipeline pipe{gen.group("pipeline"),
                         stint::one_forward_one_backward(stages, micro_batches), most_rows * width,
                         stint::dtype::f32};
    saved_.resize(static_cast<std::size_t>(pipe.slots()));

    while (gen.steps_remain(steps)) {
      samples_ = sampler_.next(batch, replica);
      layer_.gradient = {};
      loss_ = {};
      pipe.run(
          stream_, [&](const auto& work) { forward(work); },
          [&](const auto& work) { backward(work); });
      gen.group("data").all_reduce(layer_.gradient, stream_);
      gen.world().all_reduce(loss_, stream_);
      gen.commit(stream_, [&] { update(); }, {.loss = loss_[0]});
    }
    if (gen.is_coordinator() && loss_[0] > 0) std::cout << "loss " << loss_[0] << '\n';
  }

 private:
  struct activations {
    row x;
    row y;
  };

  void forward(const stint::stage_work& work) {
    const auto* in = reinterpret_cast<const row*>(work.in.data());
    auto* out = reinterpret_cast<row*>(work.out.data());
    auto& saved = saved_[static_cast<std::size_t>(work.slot)];
    saved.clear();
    for (const auto sample : samples_of(work)) {
      const row x = place_ == 0 ? features_of(sample) : *in++;
      saved.push_back({x, layer_.forward(x)});
      if (place_ + 1 < stages) *out++ = saved.back().y;
    }
  }

  void backward(const stint::stage_work& work) {
    const auto* in = reinterpret_cast<const row*>(work.in.data());
    auto* out = reinterpret_cast<row*>(work.out.data());
    auto sample = samples_of(work).begin();
    for (const auto& [x, y] : saved_[static_cast<std::size_t>(work.slot)]) {
      const row dx = layer_.backward(x, y, place_ + 1 == stages ? compare(y, *sample++) : *in++);
      if (place_ > 0) *out++ = dx;
    }
  }

  /// Adds to the loss, and gives its gradient by `y`.
  row compare(const row& y, std::uint64_t sample) {
    const row features = features_of(sample);
    row dy{};
    for (std::size_t i = 0; i < width; ++i) {
      const float miss = y[i] - features[width - 1 - i];
      loss_[0] += miss * miss / (2 * batch);
      dy[i] = miss / batch;
    }
    return dy;
  }

  void update() {
    for (std::size_t i = 0; auto& each : layer_.weights)
      each -= learning_rate * layer_.gradient[i++];
  }

  std::span<const std::uint64_t> samples_of(const stint::stage_work& work) const {
    const auto [begin, end] =
        stint::position{work.micro_batch, micro_batches}.share_of(std::ssize(samples_));
    return {samples_.begin() + begin, samples_.begin() + end};
  }

  int place_;
  stage layer_;
  stint::sampler sampler_{/*samples=*/1000, /*seed=*/1};
  std::vector<std::uint64_t> samples_;
  std::vector<std::vector<activations>> saved_;  ///< By slot.
  std::array<float, 1> loss_{};
  stint::state state_;
  stint::cpu::stream stream_;
};

}  // namespace

int main(int argc, char** argv) {
  return stint::guarded_main([&] {
    const std::int64_t steps = argc > 1 ? std::stoll(argv[1]) : 2000;
    auto options = stint::options::from_environment();
    options.axes = {{"data"}, {"pipeline", stages}};
    std::optional<worker> mine;
    stint::job<stint::host>{options}.run([&](generation& gen) {
      // A rank keeps its stage, unless it comes back as a spare.
      const int place = gen.mesh().along("pipeline").index;
      if (!mine || mine->place() != place) mine.emplace(place);
      mine->train(gen, steps);
    });
  });
}
