#include <algorithm>
#include <stint/stint.hpp>

#include "model.hpp"

/// The slice of the parameters that this rank updates.
struct shard {
  stint::position place{.index = 0, .count = 0};  // None yet.
  tensor weights;
  tensor momentum;
  tensor gradient;

  /// Tells the state which slice that is. A slice that stays where it is keeps its contents.
  void move_to(stint::position next, stint::state& state) {
    if (next == place) return;
    place = next;
    state.remove("weights");
    state.remove("momentum");
    weights = momentum = gradient = tensor(parameters / place.count);
    const stint::layout slice{
        .shape = {parameters}, .region = place.share_of(parameters), .split_over = {"data"}};
    state.add("weights", weights, slice);
    state.add("momentum", momentum, slice);
  }

  void initialise() {
    std::ranges::fill(weights, 0);
    std::ranges::fill(momentum, 0);
  }
};

int main() {
  return stint::guarded_main([] {
    shard mine;
    tensor weights(parameters);  // A working copy, which is not in the state.
    tensor gradient(parameters);
    tensor loss(1);
    stint::sampler sampler{samples, /*seed=*/1};
    stint::cpu::stream stream;

    stint::state state;
    sampler.add_to(state);

    auto options = stint::options::from_environment();
    options.legal_size = [](int ranks) { return parameters % ranks == 0; };
    stint::job<stint::host> job{options};
    job.run([&](auto& gen) {
      auto& group = gen.group("data");
      const auto place = gen.mesh().along("data");
      const auto gather_weights = [&] {
        group.all_gather(mine.weights, weights, stream);
        group.wait();
      };
      mine.move_to(place, state);
      gen.restore(state, [&] { mine.initialise(); });
      gather_weights();
      while (gen.steps_remain(steps)) {
        loss[0] = forward_backward(weights, sampler.next(batch, place), gradient);
        group.reduce_scatter(gradient, mine.gradient, stream);
        group.all_reduce(loss, stream);
        const auto update_mine = [&] { update(mine.weights, mine.momentum, mine.gradient); };
        gen.commit(stream, update_mine, {.loss = loss[0]});
        gather_weights();
      }
      if (gen.is_coordinator() && !gen.is_stopping()) print_result(weights);
    });
  });
}
