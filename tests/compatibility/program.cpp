// Written against release 0.1 and frozen: every later release must compile it and give its results.
//
//   program train STEPS   a job, which checks its state after each restore and each step
//   program parts FOLDER  the parts that work without a job
#include <csignal>
#include <iostream>
#include <stint/checkpoint/pretrained.hpp>
#include <stint/data/data_loader.hpp>
#include <stint/health/pairs.hpp>
#include <stint/job/control.hpp>
#include <stint/launch/launcher.hpp>
#include <stint/stint.hpp>
#include <stint/store/open.hpp>
#include <stint/store/wrappers.hpp>
#include <stint/testing/communicator_checks.hpp>
#include <stint/testing/store_checks.hpp>
#include <stint/topology/discovery.hpp>
#include <stint/topology/hostlist.hpp>
#include <stint/topology/models.hpp>
#include <stint/topology/placement.hpp>

namespace {

namespace topology = stint::topology;

constexpr std::int64_t rows = 5;
constexpr std::int64_t columns = 4;
constexpr std::int64_t batch = 6;

void expect(bool holds, const std::string& what) {
  if (!holds) throw stint::config_error{"not as in release 0.1: " + what};
}

/// Each element is its position plus 100 for each step. `seen` sums the samples so far.
class model {
 public:
  model() {
    state.add("whole", whole_, {.shape = {rows, columns}});
    state.add("half", half_);
    state.add("seen", seen);
    state.add_small("steps", steps_);
    sampler.add_to(state);
    set(0);
  }

  void shard(stint::position place) {
    const auto range = place.share_of(rows * columns);
    if (!flat_.empty() && range.begin == first_ && range.end - first_ == std::ssize(flat_)) return;
    state.remove("flat");
    first_ = range.begin;
    flat_.assign(static_cast<std::size_t>(range.end - range.begin), -1);
    state.add("flat", flat_, {.shape = {rows, columns}, .region = range, .split_over = {"data"}});
  }

  void set(std::int64_t steps) {
    steps_ = steps;
    for (auto next = 100 * steps; auto& each : whole_) each = static_cast<float>(next++);
    for (auto next = first_ + 100 * steps; auto& each : flat_) each = next++;
    half_[0] = stint::bfloat16{static_cast<float>(steps % 100)};
  }

  void check(std::int64_t steps) {
    const auto before = std::tuple{steps_, whole_, flat_, static_cast<float>(half_[0])};
    set(steps);
    expect(before == std::tuple{steps_, whole_, flat_, static_cast<float>(half_[0])}, "the state");
  }

  stint::state state;
  stint::sampler sampler{/*samples=*/1000, /*seed=*/7};
  std::array<std::uint64_t, 1> seen{};

 private:
  std::array<float, rows * columns> whole_{};
  std::vector<std::int64_t> flat_;
  std::array<stint::bfloat16, 1> half_{};
  std::int64_t first_ = 0;
  std::int64_t steps_ = 0;
};

void train(std::int64_t steps) {
  const auto variables = stint::environment::of_process();
  auto options = stint::options::from_environment(variables);
  options.axes = {{"data", stint::axis::elastic}};
  options.checkpoint_every = 10;
  options.fingerprint["model"] = "compatibility";
  options.live_fingerprint["steps"] = std::to_string(steps);
  options.wrap_checkpoints = stint::store_wrappers{};
  options.health.policy = stint::default_policy;
  options.peak_flops = 1e6;

  model mine;
  std::array<std::uint64_t, 1> sum{};
  stint::cpu::stream stream;
  stint::job<stint::host> job{options};
  job.run([&](stint::generation<stint::host>& gen) {
    const auto watch = gen.watch({.name = "nothing"});
    const auto place = gen.mesh().along("data");
    mine.shard(place);
    const stint::restored_from source = gen.restore(mine.state, [&] { mine.set(0); });
    stint::reducer reducer{gen.group("data"), {sum}};
    while (gen.steps_remain(steps)) {
      mine.check(gen.step());
      const bool dies = gen.number() == 1 && place.index == 1 && gen.step() == 15;
      if (dies) std::raise(SIGKILL);
      std::this_thread::sleep_for(stint::seconds{0.01});
      sum = {};
      for (const auto sample : mine.sampler.next(batch, place)) sum[0] += sample;
      reducer.ready(0, stream);
      reducer.finish(stream);
      const auto update = [&, next = gen.step() + 1] {
        mine.set(next);
        mine.seen[0] += sum[0];
      };
      gen.commit(stream, update, {.loss = 1.0 / static_cast<double>(gen.step() + 1), .flops = 1e3});
    }
    const auto section = gen.section("evaluation", stint::seconds{60});
    gen.record("validation", {{"step", gen.step()}, {"loss", 0.5}, {"from", name_of(source)}});
    if (gen.is_coordinator()) std::cout << "seen " << mine.seen[0] << '\n';
  });
}

void use_checkpoints(const std::string& folder) {
  const auto run = stint::open_store(folder + "/run", {}, stint::store_check::writable);
  model saved;
  saved.shard({});
  saved.set(3);
  stint::cpu::stream stream;
  stint::checkpointer<stint::cpu> checkpoints{run, {.keep = 2, .fingerprint = {{"a", "b"}}}};
  checkpoints.reserve(saved.state, stint::mesh{0, 1});
  const stint::version at{stint::next_generation(run), 3};
  stint::pending_copy copy = checkpoints.save(saved.state, stint::mesh{0, 1}, at, stream);
  copy.wait();
  checkpoints.flush();

  model loaded;
  loaded.shard({1, 3});
  expect(checkpoints.restore(loaded.state) == at, "restore");
  loaded.check(3);
  const stint::checkpoint_info newest = stint::list_checkpoints(run).at(0);
  expect(stint::await_checkpoint(run, {}, stint::seconds{1})->key == newest.key, "await");
  expect(stint::pin_checkpoint(run, newest.key), "pin");
  expect(stint::list_pins(run, newest.key).size() == 1, "pins");
  expect(stint::unpin_checkpoint(run, newest.key), "unpin");
  expect(stint::verify_checkpoint(run, newest.key).empty(), "verify");
  const stint::directory_store fork{folder + "/fork"};
  expect(stint::fork_checkpoint(run, newest.key, fork).at.step == 3, "fork");
  const stint::directory_store exported{folder + "/export"};
  stint::export_checkpoint(run, newest.key, exported);
  expect(stint::list_tensors(exported, "").size() == 6, "export");

  std::array<stint::float16, rows * columns> narrow{};
  stint::state part;
  part.add("whole", narrow, {.shape = {rows, columns}});
  const auto report =
      stint::load_pretrained(part, exported, "", {.allow_extra = true, .convert_floats = true});
  expect(report.extra.size() == 5 && static_cast<float>(narrow[1]) == 301, "load_pretrained");
  stint::digester digests{stint::cpu{}};
  digests.start(saved.state, stream);
  std::cout << "digest " << digests.result() << '\n';
}

void use_communicators(const std::string& folder) {
  stint::host world{stint::bootstrap_through(stint::directory_store{folder + "/meet"}, 0, 1)};
  stint::testing::check_collectives(world);
  const stint::fixed_point format{/*terms=*/4, /*bound=*/2};
  const stint::buffer<std::int64_t> sums{stint::cpu{}, 1};
  *sums.data() = format.encode(1.5) + format.encode(-0.25);
  stint::cpu::stream stream;
  world.all_reduce(stint::view{sums.data(), 1, stint::dtype::i64}, stream, stint::reduction::sum);
  world.wait();
  expect(format.decode(*sums.data()) == 1.25, "fixed_point");
}

void use_stores_and_data(const std::string& folder) {
  const stint::cached_store store{stint::directory_store{folder + "/data"},
                                  {.folder = folder + "/cache"}};
  stint::testing::store_checks().at(2).run(store);
  const std::string text = "the quick brown fox jumps over the lazy dog";
  store.create("text.txt", std::as_bytes(std::span{text}));
  stint::data_loader loader{stint::token_dataset{store, {"*.txt"}, {.context = 4}}, /*seed=*/1};
  const stint::token_batch dealt = loader.next(4, {1, 2});
  std::cout << "dealt " << std::string(dealt.inputs.begin(), dealt.inputs.end()) << '\n';
  std::cout << "identity " << loader.identity() << '\n';

  stint::event_log log{store};
  log.record({"validation", 1, {{"loss", 2.5}}});
  expect(log.flush(stint::seconds{60}), "flush");
  const auto events = stint::read_events(store).events;
  expect(events.at(0).number("loss") == 2.5 && stint::summarise(events).steps == 0, "events");
  expect(stint::flops_per_token({.parameters = 10, .layers = 1, .width = 2, .context = 3}) == 132,
         "FLOPs");
  expect(stint::peak_flops("NVIDIA GB200", stint::precision::fp8) == 5e15, "the peak");
}

void use_topology() {
  std::vector<topology::slot> slots;
  for (const auto& each : topology::gb200_nvl72(2).hosts) {
    for (int gpu = 0; gpu < 4; ++gpu) slots.push_back({each.name, each.where, gpu});
  }
  topology::request wanted{.axes = {{"data"}, {"tensor", 16}}};
  wanted.confined = topology::confinement(slots, wanted);
  expect(topology::place(slots, wanted).ranks.size() == 128, "placement");
  expect(topology::compress_hostlist(topology::expand_hostlist("n[1-3],n4")) == "n[1-4]", "hosts");
  const auto here = topology::discover();
  expect(!here.name.empty() && topology::choose_binding(here, 0, 1).gpu_ordinal == 0, "discovery");
}

void use_operations(const std::string& program, const std::string& folder) {
  stint::launch_options launch{.command = {program, "train", "2"}};
  launch.variables.set("STINT_RUN_DIR", folder + "/launched");
  launch.variables.set("STINT_RANKS", "1");
  expect(stint::launch(launch) == stint::exit_status::success, "launch");
  stint::job_control control{stint::options::from_environment(launch.variables)};
  expect(control.status().state == "finished", "status");
  control.roll_back(2, {0, 20});
  const auto results = stint::check_host({.depth = stint::check_depth::quick});
  expect(results.at(0).status == stint::check_status::pass, "checks");
}

}  // namespace

int main(int argc, char** argv) {
  return stint::guarded_main([&] {
    const std::vector<std::string> words(argv, argv + argc);
    if (words.at(1) == "train") return train(std::stoll(words.at(2)));
    use_operations(words[0], words.at(2));
    use_checkpoints(words[2]);
    use_communicators(words[2]);
    use_stores_and_data(words[2]);
    use_topology();
  });
}
