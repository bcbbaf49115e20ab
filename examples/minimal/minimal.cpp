// Fits y = 3x + 1 on any number of ranks, and survives the loss of any of them.
#include <array>
#include <iostream>
#include <stint/stint.hpp>

int main() {
  return stint::guarded_main([] {
    constexpr int batch = 64;
    std::array<float, 2> weights{};
    std::array<float, 2> gradient{};
    stint::sampler sampler{/*samples=*/1000, /*seed=*/1};
    stint::cpu::stream stream;

    stint::state state;  // All that must not be lost.
    state.add("weights", weights);
    sampler.add_to(state);

    stint::job<stint::host> job{stint::options::from_environment()};
    job.run([&](auto& gen) {  // Runs again whenever the membership changes.
      gen.restore(state);     // From own memory, a peer or a checkpoint.
      while (gen.steps_remain(2000)) {
        gradient = {};
        for (const auto sample : sampler.next(batch, gen.batch_share())) {
          const float x = static_cast<float>(sample) / 1000;
          const float error = weights[0] * x + weights[1] - (3 * x + 1);
          gradient[0] += error * x / batch;
          gradient[1] += error / batch;
        }
        gen.group("data").all_reduce(gradient, stream);
        gen.commit(stream, [&] {  // On every surviving rank, or on none.
          weights[0] -= 0.5F * gradient[0];
          weights[1] -= 0.5F * gradient[1];
        });
      }
      if (gen.is_coordinator()) std::cout << "y = " << weights[0] << "x + " << weights[1] << '\n';
    });
  });
}
