#include <array>
#include <map>
#include <stint/stint.hpp>

#include "layers.hpp"

constexpr int micro_batches = 6;
constexpr int samples = batch / micro_batches;

/// This rank's layers, each of which is a stage.
struct own_layers {
  std::map<int, matrix> weights;
  std::map<int, matrix> gradients;

  void hold(const std::vector<int>& own, stint::state& state) {
    if (weights.contains(own[0])) return;
    for (const auto& [layer, values] : weights) state.remove(name_of(layer));
    weights.clear();
    for (const int layer : own) {
      weights[layer].resize(std::size_t{width} * width);
      state.add(name_of(layer), weights[layer], {{width, width}, {}, {"pipeline"}});
    }
  }

  void set_to_zero() {
    for (auto& [layer, values] : weights) std::ranges::fill(values, 0);
  }

  void clear_gradients() {
    for (const auto& [layer, values] : weights) gradients[layer].assign(values.size(), 0);
  }

  void update() {
    for (auto& [layer, values] : weights) descend(values, gradients[layer]);
  }

  /// `x` keeps the input for the backward pass.
  void forward_stage(const stint::stage_work& work, matrix& x) {
    const auto in = work.in.as<float>();
    x = work.stage == 0 ? input_of(work) : matrix(in.begin(), in.end());
    if (work.stage + 1 < layers)
      std::ranges::copy(forward(weights[work.stage], x), work.out.as<float>().begin());
  }

  void backward_stage(const stint::stage_work& work, const matrix& x, float& loss) {
    const auto& w = weights[work.stage];
    const auto in = work.in.as<float>();
    const auto dy = work.stage + 1 < layers ? matrix(in.begin(), in.end())
                                            : compare(forward(w, x), input_of(work), loss);
    const auto dx = backward(w, x, dy, gradients[work.stage]);
    if (work.stage > 0) std::ranges::copy(dx, work.out.as<float>().begin());
  }

  static matrix input_of(const stint::stage_work& work) {
    const std::int64_t first = std::int64_t{samples} * work.micro_batch;
    return inputs(first, first + samples);
  }
};

int main() {
  return stint::guarded_main([] {
    own_layers own;
    std::array<float, 1> loss{};
    stint::cpu::stream stream;
    stint::state state;

    auto options = stint::options::from_environment();
    options.axes = {{"pipeline", 2}};
    stint::job<stint::host> job{options};
    job.run([&](stint::generation<stint::host>& gen) {
      const auto schedule = stint::one_forward_one_backward(2, micro_batches, /*interleave=*/2);
      stint::pipeline pipeline{gen.group("pipeline"), schedule, std::size_t{samples} * width,
                               stint::dtype::f32};
      std::vector<matrix> saved(std::size_t(pipeline.slots()));
      const auto forward_stage = [&](const auto& work) {
        own.forward_stage(work, saved[work.slot]);
      };
      const auto backward_stage = [&](const auto& work) {
        own.backward_stage(work, saved[work.slot], loss[0]);
      };
      own.hold(pipeline.stages(), state);
      gen.restore(state, [&] { own.set_to_zero(); });
      while (gen.steps_remain(steps)) {
        own.clear_gradients();
        loss[0] = 0;
        pipeline.run(stream, forward_stage, backward_stage);
        gen.world().all_reduce(loss, stream);
        gen.commit(stream, [&] { own.update(); }, {.loss = loss[0]});
      }
      if (gen.is_coordinator() && !gen.is_stopping()) print_loss(loss[0]);
    });
  });
}
