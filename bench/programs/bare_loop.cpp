// The steps of paced_job on a communicator alone, or inside a job, to show what the job costs. It
// prints the mean seconds of a step.
//
//   stint run -n RANKS --run-dir DIR -- bare_loop bare|job STEPS MILLISECONDS
#include <fmt/core.h>

#include <array>
#include <chrono>
#include <random>
#include <stint/comm/store_bootstrap.hpp>
#include <stint/stint.hpp>
#include <string>
#include <thread>

namespace {

double mean_step(stint::host& world, int steps, std::chrono::milliseconds work,
                 const std::function<void(stint::cpu::stream&)>& end_step) {
  constexpr int warm_up = 3;
  stint::cpu::stream stream;
  std::array<std::int64_t, 1> number{};
  auto start = std::chrono::steady_clock::now();
  for (int step = -warm_up; step < steps; ++step) {
    if (step == 0) start = std::chrono::steady_clock::now();
    std::this_thread::sleep_for(work);
    world.all_reduce(number, stream);
    end_step(stream);
  }
  return stint::seconds{std::chrono::steady_clock::now() - start}.count() / steps;
}

}  // namespace

int main(int argc, char** argv) {
  return stint::guarded_main([&] {
    if (argc != 4) throw stint::config_error{"usage: bare_loop bare|job STEPS MILLISECONDS"};
    const auto options = stint::options::from_environment();
    const int steps = std::stoi(argv[2]);
    const std::chrono::milliseconds work{std::stoi(argv[3])};
    double time = 0;
    if (std::string{argv[1]} == "bare") {
      stint::host world{stint::bootstrap_through(stint::directory_store{options.run_dir},
                                                 options.local_rank, options.ranks)};
      time = mean_step(world, steps, work, [&](auto&) { world.wait(); });
    } else {
      std::array<std::int64_t, 1> counter{};
      std::mt19937_64 engine;
      stint::state state;
      state.add_small("engine", engine);
      state.add("counter", counter);
      stint::job<stint::host>{options}.run([&](auto& gen) {
        gen.restore(state);
        time = mean_step(gen.world(), steps, work,
                         [&](auto& stream) { gen.commit(stream, [&] { ++counter[0]; }); });
      });
    }
    if (options.local_rank == 0) fmt::print("{}\n", time);
  });
}
