#include <stint/stint.hpp>

#include "model.hpp"

int main() {
  return stint::guarded_main([] {
    tensor weights(parameters);
    tensor momentum(parameters);
    tensor gradient(parameters);
    tensor loss(1);
    stint::sampler sampler{samples, /*seed=*/1};
    stint::cpu::stream stream;

    stint::state state;
    state.add("weights", weights);
    state.add("momentum", momentum);
    sampler.add_to(state);

    stint::job<stint::host> job{stint::options::from_environment()};
    job.run([&](auto& gen) {
      auto& group = gen.group("data");
      const auto place = gen.mesh().along("data");
      gen.restore(state);
      while (gen.steps_remain(steps)) {
        loss[0] = forward_backward(weights, sampler.next(batch, place), gradient);
        group.all_reduce(gradient, stream);
        group.all_reduce(loss, stream);
        gen.commit(stream, [&] { update(weights, momentum, gradient); }, {.loss = loss[0]});
      }
      if (gen.is_coordinator() && !gen.is_stopping()) print_result(weights);
    });
  });
}
