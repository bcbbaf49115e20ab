// Times the host backend's fp32 all-reduce. Start it with `stint run`; it prints one JSON line.
#include <fmt/core.h>

#include <algorithm>
#include <chrono>
#include <stint/stint.hpp>
#include <string>
#include <vector>

namespace {

double median_seconds(stint::host& world, std::size_t bytes) {
  stint::cpu::stream stream;
  stint::buffer<float> data{stint::cpu{}, bytes / sizeof(float)};
  std::ranges::fill(data, 0.0F);
  std::vector<double> times(bytes > (std::size_t{8} << 20U) ? 15 : 300);
  for (auto& each : times) {
    const auto start = std::chrono::steady_clock::now();
    world.all_reduce(data, stream);
    world.wait();
    each = stint::seconds{std::chrono::steady_clock::now() - start}.count();
  }
  std::ranges::sort(times);
  world.all_reduce(times, stream, stint::reduction::max);
  world.wait();
  return times[times.size() / 2];
}

}  // namespace

int main(int argc, char** argv) {
  return stint::guarded_main([&] {
    auto options = stint::options::from_environment();
    options.checkpoint_at_finish = false;
    if (argc > 1 && std::string{argv[1]} == "tcp")
      options.host = std::to_string(options.local_rank);
    stint::state nothing;
    stint::job<stint::host> job{options};
    job.run([&](auto& gen) {
      gen.restore(nothing);
      std::string line;
      for (const std::size_t bytes : {4U << 10U, 1U << 20U, 64U << 20U}) {
        line += fmt::format("{}\"{}\": {}", line.empty() ? "" : ", ", bytes,
                            median_seconds(gen.world(), bytes));
      }
      if (gen.is_coordinator()) fmt::print("{{{}}}\n", line);
    });
  });
}
