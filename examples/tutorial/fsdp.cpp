#include <array>
#include <stint/stint.hpp>

#include "layers.hpp"

int main() {
  return stint::guarded_main([] {
    std::array<matrix, layers> saved;
    std::array<float, 1> loss{};
    stint::cpu::stream stream;
    stint::state state;

    stint::sharded_parameters<stint::host> model{state};
    std::vector<stint::parameter_unit> units(layers);
    for (int i = 0; auto& each : units) each.parameters = {{name_of(i++), {{width, width}}}};
    const auto set_to_zero = [](const auto& shard) { std::ranges::fill(shard.weights, 0); };
    const auto update = [](const auto& shard) { descend(shard.weights, shard.gradient); };

    stint::job<stint::host> job{stint::options::from_environment()};
    job.run([&](stint::generation<stint::host>& gen) {
      const auto [begin, end] = gen.mesh().along("data").share_of(batch);
      const auto mine = inputs(begin, end);
      model.join(gen, stream, units);
      gen.restore(state, [&] { model.initialise(stream, set_to_zero); });
      while (gen.steps_remain(steps)) {
        matrix x = mine;
        model.forward(stream, [&](const stint::gathered_unit& layer) {
          x = forward(layer.weights(0).as<float>(), saved[layer.unit] = x);
        });
        x = compare(x, mine, loss[0] = 0);
        model.backward(stream, [&](const stint::gathered_unit& layer) {
          const auto gradient = layer.gradient(0).as<float>();
          x = backward(layer.weights(0).as<float>(), saved[layer.unit], x, gradient);
        });
        gen.world().all_reduce(loss, stream);
        gen.commit(stream, [&] { model.update(stream, update); }, {.loss = loss[0]});
      }
      if (gen.is_coordinator() && !gen.is_stopping()) print_loss(loss[0]);
    });
  });
}
