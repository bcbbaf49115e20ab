#include <array>
#include <stint/stint.hpp>

#include "layers.hpp"

// The four layers stand side by side as experts, and each sample goes to one of them.
int main() {
  return stint::guarded_main([] {
    constexpr std::size_t size = std::size_t{width} * width;
    matrix weights(2 * size);  // Of this rank's two experts.
    matrix gradient(2 * size);
    const auto own = [](matrix& all, int expert) {
      return std::span{all}.subspan(expert * size, size);
    };
    std::array<matrix, 2> saved;
    matrix y;
    matrix dy;
    matrix dx;
    std::array<float, 1> loss{};
    stint::cpu::stream stream;
    stint::state state;
    int held = -1;

    auto options = stint::options::from_environment();
    options.axes = {{"data"}, {"expert", 2}};
    stint::job<stint::host> job{options};
    job.run([&](stint::generation<stint::host>& gen) {
      if (const auto place = gen.mesh().along("expert"); std::exchange(held, place.index) != held) {
        state.remove("experts");
        state.add("experts", weights, {{layers * size}, place.share_of(layers * size), {"expert"}});
      }
      const auto [begin, end] =
          stint::position{gen.mesh().rank(), gen.mesh().size()}.share_of(batch);
      const auto x = inputs(begin, end);
      y = dx = x;
      std::vector<std::int32_t> choices;
      for (auto sample = begin; sample < end; ++sample)
        choices.push_back(int(sample * sample % 7 % layers));

      stint::expert_dispatch experts{gen.group("expert"), {layers, 1, width, stint::dtype::f32}};
      const auto forward_expert = [&](const stint::expert_work& work) {
        const auto in = work.in.as<float>();
        saved[work.expert].assign(in.begin(), in.end());
        std::ranges::copy(forward(own(weights, work.expert), in), work.out.as<float>().begin());
      };
      const auto backward_expert = [&](const stint::expert_work& work) {
        std::ranges::copy(backward(own(weights, work.expert), saved[work.expert],
                                   work.in.as<float>(), own(gradient, work.expert)),
                          work.out.as<float>().begin());
      };
      gen.restore(state, [&] { std::ranges::fill(weights, 0); });
      while (gen.steps_remain(steps)) {
        std::ranges::fill(gradient, 0);
        const auto routing = experts.route(choices, stream);
        experts.run(routing, x, y, stream, forward_expert);
        gen.world().wait(stream);  // This thread reads `y` next.
        dy = compare(y, x, loss[0] = 0);
        experts.run(routing, dy, dx, stream, backward_expert);
        gen.group("data").all_reduce(gradient, stream);
        gen.world().all_reduce(loss, stream);
        gen.commit(stream, [&] { descend(weights, gradient); }, {.loss = loss[0]});
      }
      if (gen.is_coordinator() && !gen.is_stopping()) print_loss(loss[0]);
    });
  });
}
