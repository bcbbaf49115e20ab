// Times FSDP, pipelines or expert dispatch on the host backend, with sleeps in place of compute.
// Start it with `stint run`. Its argument is a workload of suites.py, and it prints seconds as one
// JSON line.
#include <algorithm>
#include <chrono>
#include <iostream>
#include <nlohmann/json.hpp>
#include <random>
#include <stint/stint.hpp>
#include <thread>
#include <vector>

namespace {

using nlohmann::json;

void sleep_for(double seconds) { std::this_thread::sleep_for(stint::seconds{seconds}); }

/// The slowest rank's time for each call but the first, which warms up.
std::vector<double> seconds_of(const std::function<void()>& action, int calls, stint::host& world,
                               stint::cpu::stream& stream) {
  std::vector<double> times;
  for (int call = 0; call <= calls; ++call) {
    world.barrier(stream);
    world.wait(stream);
    const auto start = std::chrono::steady_clock::now();
    action();
    world.wait(stream);
    if (call > 0) times.push_back(stint::seconds{std::chrono::steady_clock::now() - start}.count());
  }
  world.all_reduce(times, stream, stint::reduction::max);
  world.wait();
  return times;
}

json time_fsdp(const json& work, stint::generation<stint::host>& gen, stint::state& state,
               stint::cpu::stream& stream) {
  std::vector<stint::parameter_unit> units(work["layers"].get<std::size_t>());
  for (int layer = 0; auto& each : units)
    each.parameters = {
        {std::to_string(layer++), {.shape = {work["elements"].get<std::int64_t>()}}}};
  stint::sharded_parameters<stint::host> model{state};
  model.join(gen, stream, units);
  model.initialise(stream, [](const auto& shard) { std::ranges::fill(shard.weights, 0); });
  gen.restore(state);
  const auto time = [&](double forward) {
    const auto step = [&] {
      model.forward(stream, [&](const auto&) { sleep_for(forward); });
      model.backward(stream, [&](const auto&) { sleep_for(2 * forward); });
      model.gradient_norm(stream);
      model.update(stream, [](const auto&) {});
      model.discard_gradients();
    };
    return seconds_of(step, work["calls"], gen.world(), stream);
  };
  const auto sleeps = [&] {
    for (std::size_t i = 0; i < 2 * units.size(); ++i)
      sleep_for(work["forward_s"].get<double>() * (i < units.size() ? 1 : 2));
  };
  return {{"step", time(work["forward_s"])},
          {"communication", time(0)},
          {"compute", seconds_of(sleeps, work["calls"], gen.world(), stream)}};
}

json time_pipelines(const json& work, stint::host& world, stint::cpu::stream& stream) {
  const int ranks = world.size();
  const int micro_batches = work["micro_batches"];
  const auto time = [&](const stint::pipeline_schedule& schedule) {
    stint::pipeline pipe{world, schedule, work["elements"].get<std::size_t>(), stint::dtype::f32};
    const double forward = work["forward_s"].get<double>() * ranks / schedule.stages;
    const auto pass = [&] {
      pipe.run(
          stream, [&](const auto&) { sleep_for(forward); },
          [&](const auto&) { sleep_for(2 * forward); });
    };
    return seconds_of(pass, work["calls"], world, stream);
  };
  return {{"plain", time(stint::one_forward_one_backward(ranks, micro_batches))},
          {"eager", time(stint::eager_one_forward_one_backward(ranks, micro_batches))},
          {"interleaved", time(stint::one_forward_one_backward(ranks, micro_batches, 2))}};
}

json time_experts(const json& work, stint::host& world, stint::cpu::stream& stream) {
  const stint::expert_layout layout{work["local_experts"].get<int>() * world.size(), work["top_k"],
                                    work["width"]};
  const std::size_t tokens = work["tokens"];
  const double expert_seconds = work["expert_s"];
  std::vector<std::int32_t> choices(tokens * static_cast<std::size_t>(layout.top_k));
  std::mt19937 random{static_cast<unsigned>(world.rank())};
  for (auto& each : choices) each = std::uniform_int_distribution{0, layout.experts - 1}(random);
  const std::vector<float> in(tokens * layout.width, 1);
  std::vector<float> out(choices.size() * layout.width);

  stint::expert_dispatch dispatch{world, layout};
  const auto layer = [&] {
    dispatch.run(dispatch.route(choices, stream), in, out, stream, [&](const auto& rows) {
      std::copy_n(rows.in.data(), rows.in.bytes(), rows.out.data());
      sleep_for(expert_seconds);
    });
  };
  auto times = seconds_of(layer, work["calls"], world, stream);
  if (std::ranges::count(out, 1) != std::ssize(out)) throw stint::error{"a row did not come back"};
  return {{"dispatch", std::move(times)}};
}

}  // namespace

int main(int argc, char** argv) {
  return stint::guarded_main([&] {
    if (argc != 2) throw stint::config_error{"give one workload, as JSON"};
    const auto work = json::parse(argv[1]);
    auto options = stint::options::from_environment();
    options.checkpoint_at_finish = false;
    stint::state state;
    stint::cpu::stream stream;
    stint::job<stint::host>{options}.run([&](auto& gen) {
      const bool is_fsdp = work.contains("layers");
      if (!is_fsdp) gen.restore(state);
      const auto time = work.contains("micro_batches") ? time_pipelines : time_experts;
      const auto seconds =
          is_fsdp ? time_fsdp(work, gen, state, stream) : time(work, gen.world(), stream);
      if (gen.is_coordinator()) std::cout << seconds << '\n';
    });
  });
}
