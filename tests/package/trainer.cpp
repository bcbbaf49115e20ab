// Finds the mean of 0 to 99 by gradient descent. Rank 0 is killed on the way.
#include <array>
#include <csignal>
#include <iostream>
#include <stint/stint.hpp>

int main() {
  return stint::guarded_main([] {
    std::array<double, 1> mean{};
    std::array<double, 1> slope{};
    stint::cpu::stream stream;
    stint::state state;
    state.add("mean", mean);
    stint::job<stint::host>{stint::options::from_environment()}.run([&](auto& gen) {
      gen.restore(state);
      while (gen.steps_remain(200)) {
        if (gen.number() == 1 && gen.step() == 20 && gen.mesh().rank() == 0) std::raise(SIGKILL);
        const auto [begin, end] = gen.mesh().along("data").share_of(100);
        slope = {};
        for (auto each = begin; each < end; ++each) slope[0] += mean[0] - static_cast<double>(each);
        gen.world().all_reduce(slope, stream);
        gen.commit(stream, [&] { mean[0] -= slope[0] / 1000; });
      }
      if (gen.is_coordinator()) std::cout << "the mean is " << mean[0] << '\n';
    });
  });
}
