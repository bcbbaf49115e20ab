// A job that divides its batches with `batch_share`. Each step adds its samples to every word of a
// large state, and the job fails unless each sample has counted once. Each process appends its
// first share of a generation to the file `shares` in FOLDER.
//
//   WARM_UP       its warm-up makes `warming` in FOLDER, and lasts until `warm` is there
//   HOLD          a rank without a share returns from `restore` only once another has done so
//   DIES          `donor` or `newcomer`: one dies in the first step that overlaps a healing
//   TENSOR_RANKS  the size of a second axis, over which the state is divided
#include <fmt/core.h>

#include <algorithm>
#include <csignal>
#include <cstdint>
#include <filesystem>
#include <fstream>
#include <numeric>
#include <thread>

#include "common/backend.hpp"

namespace {

namespace fs = std::filesystem;

constexpr std::int64_t batch = 12;
constexpr std::int64_t words = 1 << 20;

const auto variables = stint::environment::of_process();
const fs::path folder = variables.text("FOLDER").value_or(".");

void await(const fs::path& path) {
  while (!fs::exists(path)) std::this_thread::sleep_for(stint::seconds{0.002});
}

fs::path sign_of_restore(std::int64_t generation) {
  return folder / fmt::format("restored-{}", generation);
}

/// It holds up a newcomer's `restore`, where the others must not be waiting.
struct slow_newcomer : stint::component {
  static constexpr auto name = "slow_newcomer";

  void after_restore(stint::generation_context& gen, stint::restored_from source) override {
    const bool is_new = !std::exchange(has_restored, true);
    if (is_new && source == stint::restored_from::peers && variables.text("HOLD"))
      await(sign_of_restore(gen.number()));
  }

  bool has_restored = false;
};

std::int64_t sum_of(const std::vector<std::uint64_t>& samples) {
  return static_cast<std::int64_t>(
      std::accumulate(samples.begin(), samples.end(), std::uint64_t{0}));
}

void note_first_share(stint::generation<backend>& gen) {
  const auto [index, count] = gen.batch_share();
  std::ofstream{folder / "shares", std::ios::app}
      << fmt::format("{} {} {}\n", gen.number(), index, count);
  fs::create_directories(sign_of_restore(gen.number()));
  if (count == gen.mesh().along("data").count) return;
  const bool is_victim = variables.text("DIES") == (index == count ? "newcomer" : "donor");
  if (is_victim && fs::create_directories(folder / "died")) std::raise(SIGKILL);
}

void check(std::span<const std::int64_t> state, std::int64_t steps) {
  const auto expected = sum_of(stint::sampler{1000, 1}.next(steps * batch, {}));
  if (std::ranges::count(state, expected) != std::ssize(state))
    throw stint::config_error{"the state is wrong"};
}

void warm_up(const stint::mesh& wanted) {
  std::ofstream{folder / "warming", std::ios::app} << wanted.size() << '\n';
  await(folder / "warm");
}

void run() {
  auto options = stint::options::from_environment();
  const int tensor_ranks = variables.number<int>("TENSOR_RANKS").value_or(1);
  options.axes.push_back({"tensor", tensor_ranks});
  if (variables.text("WARM_UP")) options.warm_up = warm_up;

  const auto device = device_type::for_local_rank(options.local_rank);
  stream_type stream{device};
  device_array<std::int64_t> weights{device, words};
  device_array<std::int64_t> gradient{device, 1};
  stint::sampler sampler{1000, 1};
  stint::state state;
  sampler.add_to(state);
  int held = -1;

  stint::job<backend> job{options, device, stint::components::standard(options), slow_newcomer{}};
  job.run([&](auto& gen) {
    const auto part = gen.mesh().along("tensor");
    if (std::exchange(held, part.index) != part.index) {
      state.remove("weights");
      const auto all = words * tensor_ranks;
      state.add("weights", weights.view(),
                {.shape = {all}, .region = part.share_of(all), .split_over = {"tensor"}});
    }
    gen.restore(state, [&] {
      weights.write(stream, [](auto mine) { std::ranges::fill(mine, 0); });
      stream.synchronize();
    });
    note_first_share(gen);
    while (gen.steps_remain(100'000'000)) {
      const auto mine = sum_of(sampler.next(batch, gen.batch_share()));
      gradient.write(stream, [&](auto sum) { sum[0] = mine; });
      gen.group("data").all_reduce(gradient.view(), stream);
      gen.commit(stream, [&] {
        const auto sum = gradient.read(stream)[0];
        weights.edit(stream, [&](auto all) {
          std::ranges::for_each(all, [&](auto& each) { each += sum; });
        });
      });
    }
    check(weights.read(stream), gen.step());
  });
}

}  // namespace

int main() { return stint::guarded_main(run); }
