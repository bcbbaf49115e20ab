// Starts a loader of a mixture, as at a resume far into a run, and draws batches from it.
// Usage: loader_bench FOLDER SOURCES BATCHES. It prints a JSON object.
#include <fmt/core.h>
#include <sys/resource.h>

#include <chrono>
#include <string>
#include <vector>

#include <stint/data/data_loader.hpp>
#include <stint/stint.hpp>

namespace {

constexpr std::int64_t context = 4096;
constexpr std::int64_t batch = 32;

void measure(const std::string& folder, int sources, int batches) {
  const auto begun = std::chrono::steady_clock::now();
  const auto elapsed = [&] {
    return stint::seconds{std::chrono::steady_clock::now() - begun}.count();
  };
  std::vector<std::string> keys;
  stint::mixture phases{{0}, {100'000'000}};
  for (int i = 0; i < sources; ++i) {
    keys.push_back(fmt::format("{}.bin", i));
    phases[0].weights.push_back(1 + i);
    phases[1].weights.push_back(sources - i);
  }
  stint::data_loader loader{
      {stint::directory_store{folder}, keys, {.context = context}}, phases, 1};
  stint::state state;
  loader.add_to(state);
  constexpr int ranks = 6'250'000;  // One vast batch takes the cursor where a resume would.
  loader.next(ranks * batch, {0, ranks});
  const double start = elapsed();

  for (int i = 0; i < batches; ++i) loader.next(batch, {0, 1});
  rusage usage{};
  ::getrusage(RUSAGE_SELF, &usage);
  fmt::print(R"({{"start": {}, "rate": {}, "bytes": {}}})", start,
             static_cast<double>(batches * batch * context) / (elapsed() - start),
             usage.ru_maxrss * 1024);
}

}  // namespace

int main(int argc, char** argv) {
  return stint::guarded_main([&] {
    if (argc != 4) throw stint::config_error{"usage: loader_bench FOLDER SOURCES BATCHES"};
    measure(argv[1], std::stoi(argv[2]), std::stoi(argv[3]));
  });
}
