// Times stint's GPU path beside bare CUDA and NCCL, in turn. bench/gpu.py starts it with
// `stint run`. Rank 0 prints one JSON line: the GPU, and the samples of each series in seconds.
//
//   gpu_bench describe|snapshots|saves|steps|enqueue MIB STEP_SECONDS ROUNDS
#include <fmt/format.h>

#include <map>
#include <string>

#include "collectives.hpp"
#include "copies.hpp"

namespace {

using namespace gpu_bench;

void print(const stint::cuda& gpu, const samples& times) {
  cudaDeviceProp properties{};
  require(cudaGetDeviceProperties(&properties, gpu.ordinal()) == cudaSuccess,
          "cudaGetDeviceProperties");
  auto line =
      fmt::format(R"({{"gpu": "{}", "gpu_bytes": {})", +properties.name, properties.totalGlobalMem);
  for (const auto& [series, each] : times) {
    line += fmt::format(R"(, "{}": [{}])", series, fmt::join(each, ", "));
  }
  fmt::print("{}}}\n", line);
}

}  // namespace

int main(int argc, char** argv) {
  return stint::guarded_main([&] {
    const std::map<std::string, samples (*)(const settings&)> measures{
        {"describe", [](const settings& /*given*/) { return samples{}; }},
        {"snapshots", time_snapshots},
        {"saves", time_saves},
        {"steps", time_steps},
        {"enqueue", time_enqueuing}};
    if (argc != 5 || !measures.contains(argv[1])) {
      throw stint::config_error{
          "usage: describe|snapshots|saves|steps|enqueue MIB STEP_SECONDS ROUNDS"};
    }
    const settings given{std::stoul(argv[2]) << 20U, stint::seconds{std::stod(argv[3])},
                         std::stoi(argv[4])};
    const auto times = measures.at(argv[1])(given);
    if (given.job.local_rank == 0) print(given.gpu, times);
  });
}
