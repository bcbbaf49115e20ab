// Times the host backend's collectives inside a job, and prints one JSON line. Start it with
// `stint run`. The argument `tcp` makes each rank a host, and any others name the collectives.
#include <algorithm>
#include <array>
#include <iostream>
#include <set>
#include <stint/stint.hpp>
#include <string>
#include <vector>

#include "timing.hpp"

namespace {

std::vector<bench::collective> collectives_of(stint::host& world, stint::view in, stint::view out,
                                              stint::cpu::stream& stream) {
  const auto ranks = static_cast<std::size_t>(world.size());
  const int ahead = (world.rank() + 1) % world.size();
  const int behind = (world.rank() + world.size() - 1) % world.size();
  const auto waited = [&](auto call) {
    return [&world, call](std::size_t count) {
      call(count);
      world.wait();
    };
  };
  const auto source = [in](std::size_t count) { return in.slice(0, count); };
  const auto target = [out](std::size_t count) { return out.slice(0, count); };
  auto* comm = &world;
  auto* on = &stream;
  return {
      {"all_reduce", waited([=](auto n) { comm->all_reduce(source(n), *on); })},
      {"reduce_scatter",
       waited([=](auto n) { comm->reduce_scatter(source(n), target(n / ranks), *on); })},
      {"all_gather", waited([=](auto n) { comm->all_gather(source(n / ranks), target(n), *on); })},
      {"all_to_all", waited([=](auto n) { comm->all_to_all(source(n), target(n), *on); })},
      {"broadcast", waited([=](auto n) { comm->broadcast(source(n), 0, *on); })},
      {"reduce", waited([=](auto n) { comm->reduce(source(n), 0, *on); })},
      {"gather", waited([=](auto n) { comm->gather(source(n / ranks), target(n), 0, *on); })},
      {"send_receive",
       waited([=](auto n) { comm->send_receive(source(n), ahead, target(n), behind, *on); })}};
}

}  // namespace

int main(int argc, char** argv) {
  return stint::guarded_main([&] {
    std::set<std::string> chosen{argv + 1, argv + argc};
    auto options = stint::options::from_environment();
    options.checkpoint_at_finish = false;
    if (chosen.erase("tcp") > 0) options.host = std::to_string(options.local_rank);
    const stint::buffer<float> in{stint::cpu{}, bench::most_floats};
    const stint::buffer<float> out{stint::cpu{}, bench::most_floats};
    std::ranges::fill(in, 0.0F);
    std::ranges::fill(out, 0.0F);
    stint::cpu::stream stream;
    stint::state nothing;
    stint::job<stint::host>{options}.run([&](auto& gen) {
      gen.restore(nothing);
      auto collectives = collectives_of(gen.world(), in, out, stream);
      std::erase_if(collectives, [&](const bench::collective& each) {
        return !chosen.empty() && !chosen.contains(each.first);
      });
      // Each batch is a step, so that its calls are recorded and timed as a trainer's are.
      const auto line = bench::time_collectives(collectives, [&](double seconds) {
        gen.commit(stream, [] {});
        std::array slowest{seconds};
        gen.world().all_reduce(slowest, stream, stint::reduction::max);
        gen.world().wait();
        return slowest[0];
      });
      if (gen.is_coordinator()) std::cout << line << '\n';
    });
  });
}
