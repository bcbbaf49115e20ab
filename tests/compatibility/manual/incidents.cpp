// Frozen: a job of release 0.1 that brings about the events which program.cpp does not.
//
//   incidents slow_store      the first save is late and then fails, and a batch is not finite
//   incidents hang            the last rank of generation 1 hangs in its second step
//   incidents sick            it reports a finding that evicts its host
//   incidents record NAME...  it tries to log events of those names, and prints the refused ones
//   incidents throw ERROR     it throws that
#include <functional>
#include <future>
#include <iostream>
#include <span>
#include <stint/stint.hpp>
#include <string>
#include <thread>
#include <vector>

namespace {

using job = stint::job<stint::host>;
using generation = stint::generation<stint::host>;
using bytes = std::span<const std::byte>;

/// A store that holds up the shards of step 2 until `gives_up` is ready, and then refuses them.
struct slow_store {
  stint::any_store inner;
  std::shared_future<void> gives_up;

  bool create(const std::string& key, bytes data, stint::readers who) const {
    if (key.find("step-000000000002/shard") == std::string::npos) {
      return inner.create(key, data, who);
    }
    gives_up.wait();
    throw stint::storage_error{"the disk is full"};
  }
  void replace(const std::string& key, bytes data) const { inner.replace(key, data); }
  void append(const std::string& key, bytes data) const { inner.append(key, data); }
  auto read(const std::string& key, std::uint64_t offset, std::span<std::byte> into) const {
    return inner.read(key, offset, into);
  }
  auto size(const std::string& key) const { return inner.size(key); }
  auto list(const std::string& key) const { return inner.list(key); }
  void remove(const std::string& key) const { inner.remove(key); }
  auto locate(const std::string& key) const { return inner.locate(key); }
};

/// Takes `steps` steps, of which `compute` is all but the commit.
void train(const stint::options& options, std::int64_t steps,
           const std::function<stint::step_report(job&, generation&)>& compute) {
  std::vector<float> weights(4);
  stint::state state;
  state.add("weights", weights);
  stint::cpu::stream stream;
  job mine{options};
  mine.run([&](generation& gen) {
    gen.restore(state);
    while (gen.steps_remain(steps)) gen.commit(stream, [&] { ++weights[0]; }, compute(mine, gen));
  });
}

void save_slowly(stint::options options) {
  std::promise<void> has_missed_a_save;
  options.checkpoint_every = 2;
  options.wrap_checkpoints = [gives_up = has_missed_a_save.get_future().share()](auto inner) {
    return slow_store{inner, gives_up};
  };
  train(options, 8, [&](job& /*mine*/, generation& gen) {
    stint::step_report report{.data_wait = stint::seconds{0.001}};
    if (gen.step() == 5) has_missed_a_save.set_value();
    if (gen.step() == 6) {
      const auto section = gen.section("evaluation", stint::seconds{600});
      const auto is_finite = [](stint::position /*share*/) { return false; };
      report.skip = !gen.blame_non_finite(gen.mesh().along("data"), is_finite);
    }
    return report;
  });
}

stint::step_report hang(job& /*mine*/, generation& gen) {
  const bool is_last = gen.mesh().rank() == gen.mesh().size() - 1;
  if (gen.number() == 1 && gen.step() == 1 && is_last) {
    std::this_thread::sleep_for(std::chrono::hours{1});
  }
  return {};
}

stint::step_report fall_ill(job& mine, generation& gen) {
  if (gen.step() == 1) mine.report({"fans", "fan 3 has stopped", stint::remedy::evict});
  std::this_thread::sleep_for(stint::seconds{0.01});
  return {};
}

stint::step_report record(generation& gen, std::span<const std::string> names) {
  for (const auto& name : names) try {
      gen.record(name, {{"loss", 0.5}});
    } catch (const stint::config_error&) {
      std::cout << "refused " << name << '\n';
    }
  return {};
}

void throw_error(const std::string& type) {
  if (type == "config_error") throw stint::config_error{type};
  if (type == "fatal_error") throw stint::fatal_error{type};
  if (type == "no_progress") throw stint::no_progress{type};
  if (type == "preempted") throw stint::preempted{type};
  throw stint::error{type};
}

}  // namespace

int main(int argc, char** argv) {
  return stint::guarded_main([&] {
    const std::vector<std::string> words(argv, argv + argc);
    const auto& incident = words.at(1);
    const auto options = stint::options::from_environment();
    if (incident == "slow_store") return save_slowly(options);
    if (incident == "hang") return train(options, 2, hang);
    if (incident == "sick") return train(options, 1'000'000, fall_ill);
    if (incident == "throw") return throw_error(words.at(2));
    train(options, 1,
          [&](job& /*mine*/, generation& gen) { return record(gen, std::span{words}.subspan(2)); });
  });
}
