// Times what could grow with the number of tensors, through the public interface.
//
//   many_tensors_bench snapshot DIR TENSORS MB   a step with a snapshot, in memory that both share
//   many_tensors_bench replica DIR TENSORS MB    the same with a copy to the other rank's memory
//   many_tensors_bench heal DIR TENSORS MB       a restore in which one of two ranks has nothing
//   many_tensors_bench save DIR TENSORS MB       the call of `checkpointer::save`
//   many_tensors_bench add|remove|boxes COUNT    all the tensors, or one tensor of so many boxes
//   many_tensors_bench write DIR TENSORS RANKS   a checkpoint with tiny payloads, for `load`
//   many_tensors_bench load DIR TENSORS RANKS    one rank's restore from that
//
// It prints one JSON line: `seconds`, or a list of them as `samples`. `extra_mib` is the peak
// memory that a load adds.
#include <fmt/core.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <barrier>
#include <cstdint>
#include <cstdlib>
#include <fstream>
#include <functional>
#include <future>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include <stint/stint.hpp>

namespace {

using samples = std::vector<double>;

constexpr int rounds = 7;

double seconds_for(const std::function<void()>& action) {
  return stint::detail::time_taken(std::cref(action)).count();
}

/// A figure of /proc/self/status.
double memory_mib(const std::string& name) {
  std::ifstream file{"/proc/self/status"};
  double kib = 0;
  for (std::string word; file >> word;) {
    if (word == name + ":") file >> kib;
  }
  return kib / 1024;
}

std::string name_of(std::int64_t tensor) { return fmt::format("model.layers.{}.weight", tensor); }

/// Equal tensors, of each of which every holder has one row.
class model {
 public:
  model(std::int64_t tensors, std::int64_t bytes, stint::position holder = {})
      : values_(static_cast<std::size_t>(bytes / tensors * tensors)), holder_{holder} {
    const auto columns = bytes / tensors;
    for (std::int64_t i = 0; i < tensors; ++i) {
      stint::layout where{{holder.count, columns}, stint::box{{holder.index, 0}, {1, columns}}};
      if (holder.count > 1) where.split_over = {"data"};
      state.add(name_of(i), std::span{values_.data() + i * columns, std::size_t(columns)}, where);
    }
  }

  void fill() {
    for (std::size_t at = 0; auto& each : values_) each = value_at(at++);
  }

  void check() const {
    for (std::size_t at = 0; const auto each : values_) {
      if (each != value_at(at++)) throw stint::error{"the restored state is wrong"};
    }
  }

  stint::state state;

 private:
  std::uint8_t value_at(std::size_t at) const {
    return static_cast<std::uint8_t>((at + std::size_t(holder_.index)) % 251 + 1);
  }

  std::vector<std::uint8_t> values_;
  stint::position holder_;
};

/// Runs a job of two ranks, which are threads, and gives the longer of each of their samples.
samples on_two_ranks(const std::string& folder, const std::string& shared_memory,
                     const std::function<samples(stint::job<stint::host>&)>& body) {
  const auto run = [&](int local_rank) {
    stint::options setup;
    setup.run_dir = folder;
    setup.ranks = setup.min_ranks = 2;
    setup.local_rank = local_rank;
    setup.snapshot_memory = shared_memory;
    setup.bind = setup.notices = false;
    setup.max_lost_steps = 1;  // Each commit waits for the last step's snapshot.
    stint::job<stint::host> job{setup, stint::components::recovery(),
                                stint::components::snapshots(setup)};
    return body(job);
  };
  auto other = std::async(std::launch::async, run, 1);
  auto longer = run(0);
  std::ranges::transform(longer, other.get(), longer.begin(), std::ranges::max);
  return longer;
}

samples snapshot(const std::string& folder, std::int64_t tensors, std::int64_t bytes,
                 bool has_replica) {
  const auto memory = has_replica ? "" : fmt::format("/dev/shm/stint-bench-{}", ::getpid());
  return on_two_ranks(folder, memory, [&](auto& job) {
    constexpr int warm_up = 4;
    std::optional<model> trained;  // It must outlive the generation.
    auto gen = job.join().value();
    gen.restore(trained.emplace(tensors, bytes, gen.mesh().along("data")).state);
    stint::cpu::stream stream;
    samples taken;
    for (int step = -warm_up; step < rounds; ++step) {
      const auto time = seconds_for([&] { gen.commit(stream, [] {}); });
      if (step >= 0) taken.push_back(time);
    }
    gen.finish();
    return taken;
  });
}

samples heal(const std::string& folder, std::int64_t tensors, std::int64_t bytes) {
  std::barrier both{2};
  return on_two_ranks(folder, "", [&](auto& job) {
    std::optional<model> trained{std::in_place, tensors, bytes};
    stint::cpu::stream stream;
    samples taken;
    for (int round = -1; round < rounds; ++round) {
      auto gen = job.join().value();
      if (round >= 0 && gen.mesh().rank() == 1) trained.emplace(tensors, bytes);
      both.arrive_and_wait();
      stint::restored_from source{};
      const auto time = seconds_for([&] { source = gen.restore(trained->state); });
      if (round >= 0) {
        if (source != stint::restored_from::peers) throw stint::error{"nothing was healed"};
        trained->check();
        taken.push_back(time);
      }
      gen.commit(stream, [&] { trained->fill(); });
      both.arrive_and_wait();
      if (round + 1 == rounds) gen.finish();
    }
    return taken;
  });
}

samples save(const std::string& folder, std::int64_t tensors, std::int64_t bytes) {
  model trained{tensors, bytes};
  const stint::mesh alone;
  stint::cpu::stream stream;
  stint::checkpointer<stint::cpu> checkpoints{stint::directory_store{folder}};
  checkpoints.reserve(trained.state, alone);
  samples taken;
  for (int step = 1; step <= rounds; ++step) {
    std::optional<stint::pending_copy> copy;
    taken.push_back(
        seconds_for([&] { copy = checkpoints.save(trained.state, alone, {1, step}, stream); }));
    checkpoints.flush();
  }
  return taken;
}

double change_state(const std::string& action, std::int64_t count) {
  std::vector<std::uint8_t> values(static_cast<std::size_t>(count));
  stint::state whole;
  if (action == "boxes") {
    std::vector<stint::box> rows;
    rows.reserve(values.size());
    for (std::int64_t i = 0; i < count; ++i) rows.push_back({{2 * i, 0}, {1, 1}});
    return seconds_for([&] { whole.add("rows", values, {{2 * count, 1}, rows, {"data"}}); });
  }
  const auto adding = seconds_for([&] {
    for (std::int64_t i = 0; auto& each : values) whole.add(name_of(i++), std::span{&each, 1});
  });
  return action == "add" ? adding : seconds_for([&] {
    for (std::int64_t i = 0; i < count; ++i) whole.remove(name_of(i));
  });
}

constexpr std::int64_t tiny_row = 16;

void write(const std::string& folder, std::int64_t tensors, int ranks) {
  stint::cpu::stream stream;
  for (int rank = 0; rank < ranks; ++rank) {
    model trained{tensors, tensors * tiny_row, {rank, ranks}};
    trained.fill();
    stint::checkpointer<stint::cpu> checkpoints{stint::directory_store{folder}};
    checkpoints.save(trained.state, {rank, ranks}, {1, 1}, stream);
    checkpoints.flush();
  }
}

void load(const std::string& folder, std::int64_t tensors, int ranks) {
  model trained{tensors, tensors * tiny_row, {ranks / 2, ranks}};
  stint::checkpointer<stint::cpu> checkpoints{stint::directory_store{folder}};
  const auto before = memory_mib("VmRSS");
  const auto time = seconds_for([&] { checkpoints.restore(trained.state); });
  trained.check();
  fmt::print("{{\"seconds\": {}, \"extra_mib\": {}}}\n", time, memory_mib("VmHWM") - before);
}

void print(const samples& taken) { fmt::print("{{\"samples\": [{}]}}\n", fmt::join(taken, ", ")); }
void print(double seconds) { fmt::print("{{\"seconds\": {}}}\n", seconds); }

void run(const std::vector<std::string>& words) {
  const stint::config_error usage{
      "usage: many_tensors_bench snapshot|replica|heal|save DIR TENSORS MB, add|remove|boxes "
      "COUNT, or "
      "write|load DIR TENSORS RANKS"};
  const auto number = [&](std::size_t place) {
    const auto value = place < words.size() ? std::strtol(words[place].c_str(), nullptr, 10) : 0;
    if (value < 1 || value > 1'000'000) throw stint::config_error{usage};
    return static_cast<int>(value);
  };
  const auto action = words.empty() ? "" : words[0];
  if (action == "add" || action == "remove" || action == "boxes")
    return print(change_state(action, number(1)));
  const auto tensors = number(2);
  const auto last = number(3);
  const auto bytes = last * std::int64_t{1'000'000};
  if (action == "snapshot" || action == "replica")
    return print(snapshot(words[1], tensors, bytes, action == "replica"));
  if (action == "heal") return print(heal(words[1], tensors, bytes));
  if (action == "save") return print(save(words[1], tensors, bytes));
  if (action == "load") return load(words[1], tensors, last);
  if (action != "write") throw stint::config_error{usage};
  print(seconds_for([&] { write(words[1], tensors, last); }));
}

}  // namespace

int main(int argc, char** argv) {
  return stint::guarded_main([&] { run({argv + 1, argv + argc}); });
}
