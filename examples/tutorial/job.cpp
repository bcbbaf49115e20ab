#include <stint/stint.hpp>

#include "model.hpp"

int main() {
  return stint::guarded_main([] {
    tensor weights(parameters);
    tensor momentum(parameters);
    tensor gradient(parameters);
    stint::cpu::stream stream;

    stint::state state;
    state.add("weights", weights);
    state.add("momentum", momentum);

    stint::job<stint::host> job{stint::options::from_environment()};
    job.run([&](auto& gen) {
      gen.restore(state);
      while (gen.steps_remain(steps)) {
        forward_backward(weights, batch_of(gen.step()), gradient);
        gen.commit(stream, [&] { update(weights, momentum, gradient); });
      }
      if (gen.is_coordinator() && !gen.is_stopping()) print_result(weights);
    });
  });
}
