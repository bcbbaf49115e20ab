// Jobs of one rank, in this process: what a generation does for traffic that it cannot see.
#include <atomic>
#include <cmath>
#include <latch>
#include <random>

#include <stint/checkpoint/detail/policy/retention.hpp>
#include <stint/checkpoint/pretrained.hpp>
#include <stint/elastic/detail/checks/tensor_samples.hpp>

#include "support.hpp"

using stint::regroup;

namespace {

struct lone_job {
  explicit lone_job(stint::seconds hang_timeout = stint::seconds{60}) {
    stint::options setup;
    setup.run_dir = dir.path();
    setup.hang_timeout = hang_timeout;
    setup.abort_timeout = stint::seconds{1};
    setup.health.checksum_budget = 0;  // They would take a change for corruption at first.
    setup.on_event = events.sink();
    setup.on_fatal = [this](const std::string& cause) { fatal.set_value(cause); };
    job.emplace(setup);
  }

  stint::generation<stint::host> join() {
    auto gen = job->join().value();
    gen.restore(state);
    return gen;
  }

  test::scratch_dir dir;
  test::event_collector events;
  std::promise<std::string> fatal;
  stint::state state;
  stint::cpu::stream stream;
  std::optional<stint::job<stint::host>> job;
};

}  // namespace

TEST_SUITE_BEGIN("job");

TEST_CASE("no step commits once foreign traffic is unhealthy, and the fault names it") {
  lone_job run;
  std::atomic<bool> broken = false;
  std::atomic<int> aborts = 0;
  int updates = 0;
  {
    auto gen = run.join();
    const auto check = [&] {
      return broken ? std::optional<std::string>{"link down"} : std::nullopt;
    };
    const auto watch = gen.watch({"NVSHMEM", check, [&] { ++aborts; }});
    gen.commit(run.stream, [&] { ++updates; });
    CHECK(aborts == 0);
    run.stream.enqueue([&] { broken = true; });
    CHECK_THROWS_AS(gen.commit(run.stream, [&] { ++updates; }), regroup);
    CHECK(aborts == 1);
  }
  CHECK(run.join().step() == 1);
  CHECK(updates == 1);
  CHECK(aborts == 1);
  CHECK(run.events.values_of("cause").at(0) == "rank 0: NVSHMEM: link down");
}

TEST_CASE("a step can look for a fault before its commit") {
  lone_job run;
  auto gen = run.join();
  CHECK_NOTHROW(gen.throw_if_over());
  std::latch aborted{1};
  const auto watch = gen.watch({"a link", [] { return "down"; }, [&] { aborted.count_down(); }});
  aborted.wait();
  const auto look = [&] {
    while (true) gen.throw_if_over();
  };
  CHECK_FAILS(regroup, "a link: down", look());
}

TEST_CASE("a commit has two halves only where a fault restarts the processes") {
  lone_job run;
  CHECK_FAILS(stint::config_error, "needs restart_processes", run.join().begin_commit(run.stream));
  CHECK_FAILS(stint::config_error, "after begin_commit", run.join().end_commit(run.stream));
}

TEST_CASE("a group that only its members make must have its caller, and is made once") {
  lone_job run;
  auto gen = run.join();
  CHECK(&gen.group_among("mine", {0}) == &gen.group_among("mine", {0}));
  CHECK_FAILS(stint::config_error, "name the caller", gen.group_among("nobody's", {}));
}

TEST_CASE("an event of the user's cannot pass for one of the library's") {
  lone_job run;
  auto gen = run.join();
  for (const std::string name : {"step", "fault", "stint.later"}) {
    CHECK_FAILS(stint::config_error, "is stint's own", gen.record(name, {{"mine", "refused"}}));
  }
  CHECK_FAILS(stint::config_error, "a field 'time'",
              gen.record("train", {{"time", 1.0}, {"mine", "refused"}}));
  gen.record("train", {{"step", gen.step()}, {"mine", "logged"}});
  gen.finish();
  CHECK(run.events.values_of("mine") == std::vector<std::string>{"logged"});
}

TEST_CASE("a commit that fails leaves its stream idle, so that the step's memory can go") {
  lone_job run;
  auto gen = run.join();
  std::atomic<bool> has_run = false;
  gen.world().abort();
  run.stream.enqueue([&] {
    std::this_thread::sleep_for(stint::seconds{0.2});
    has_run = true;
  });
  CHECK_THROWS_AS(gen.commit(run.stream, [] {}), regroup);
  CHECK(has_run);
}

TEST_CASE(
    "a commit waits for a communicator that the program has split off, and meets its failure") {
  lone_job run;
  auto gen = run.join();
  auto own = gen.world().split(0, 0);
  const std::array<float, 1> in{7};
  std::array<float, 1> out{};
  stint::cpu::stream side;
  side.enqueue([] { std::this_thread::sleep_for(stint::seconds{0.2}); });
  own.all_gather(in, out, side);
  gen.commit(run.stream, [&] { CHECK(out == in); });
  own.abort();
  CHECK_THROWS_AS(gen.commit(run.stream, [] {}), regroup);
}

TEST_CASE("a wait that throws has ended the calls of the other communicators") {
  lone_job run;
  auto gen = run.join();
  auto own = gen.world().split(0, 0);
  const std::array<float, 1> in{7};
  std::array<float, 1> out{};
  std::latch unwound{1};
  run.stream.enqueue([&] { unwound.wait(); });
  gen.world().all_gather(in, out, run.stream);
  own.abort();
  CHECK_THROWS_AS(own.wait(), regroup);
  unwound.count_down();
  run.stream.synchronize();
  CHECK(out[0] == 0);
}

TEST_CASE(
    "the watch for changes outside commit neither waits for a queued update nor objects to it") {
  lone_job run;
  std::array<float, 4> weights{};
  run.state.add("weights", weights);
  auto gen = run.join();
  while (gen.step() < 18)
    gen.commit(run.stream, [&] { run.stream.enqueue([&] { ++weights[0]; }); });
  std::latch committed{1};
  gen.commit(run.stream, [&] { run.stream.enqueue([&] { committed.wait(), ++weights[0]; }); });
  committed.count_down();
  gen.commit(run.stream, [] {});
  ++weights[1];
  CHECK_FAILS(stint::config_error, "'weights' changed outside", gen.commit(run.stream, [] {}));
}

TEST_CASE("excerpts that are taken behind a queued update show a later change") {
  std::vector<float> weights(100'000);
  stint::state state;
  state.add("weights", weights);
  auto& whole = stint::detail::state_access::of(state);
  whole.confirm({1, 5}, 1);
  stint::detail::device_copier<stint::cpu> device{stint::cpu{}};
  stint::detail::tensor_samples samples{device};
  samples.begin_generation();
  std::latch taken{1};
  stint::cpu::stream stream;
  stream.enqueue([&] { taken.wait(), std::ranges::fill(weights, 1.0F); });
  device.follow(stream);
  samples.take(whole);
  taken.count_down();
  CHECK(samples.changed().empty());
  std::ranges::fill(weights, 2.0F);
  CHECK(samples.changed() == std::set<std::string>{"weights"});
}

TEST_CASE("the code after the loop cannot tear the last checkpoint") {
  const test::scratch_dir dir;
  std::vector<float> weights(std::size_t{1} << 23U);
  stint::state state;
  state.add("weights", weights);
  stint::options setup;
  setup.run_dir = dir.path();
  setup.checkpoint_every = 0;
  stint::cpu::stream stream;
  stint::job<stint::host>{setup}.run([&](auto& gen) {
    gen.restore(state);
    while (gen.steps_remain(3)) gen.commit(stream, [&] { ++weights.back(); });
    weights.back() = -1;
  });
  stint::load_pretrained(state, dir.store(), stint::list_checkpoints(dir.store()).back().key);
  CHECK(weights.back() == 3);
}

TEST_CASE("the watchdog frees a blocked training thread, with all aborts running at once") {
  lone_job run;
  auto gen = run.join();
  std::latch both_aborting{2};
  const auto abort = [&] { both_aborting.arrive_and_wait(); };
  const auto healthy = gen.watch({"first", {}, abort});
  const auto broken = gen.watch({"second", [] { return "lost a peer"; }, abort});
  both_aborting.wait();
  CHECK_THROWS_AS(gen.commit(run.stream, [] {}), regroup);
}

TEST_CASE("a registration that has ended is neither checked nor aborted") {
  lone_job run;
  std::atomic<int> calls = 0;
  {
    auto gen = run.join();
    const auto check = [&] { return ++calls, std::nullopt; };
    gen.watch({"gone", check, [&] { ++calls; }}).reset();
    calls = 0;
    gen.commit(run.stream, [] {});
  }
  CHECK(calls == 0);
}

TEST_CASE("work that never ends is aborted at the hang timeout") {
  lone_job run{stint::seconds{0.2}};
  std::latch aborted{1};
  {
    auto gen = run.join();
    const auto watch = gen.watch({"a graph", {}, [&] { aborted.count_down(); }});
    run.stream.enqueue([&] { aborted.wait(); });
    CHECK_THROWS_AS(gen.commit(run.stream, [] {}), regroup);
  }
  CHECK(run.join().step() == 0);
  CHECK(run.events.values_of("cause").at(0) ==
        "rank 0: the step's work on the device timed out after 0.2 s");
}

TEST_CASE("a declared section may outlast the hang timeout, but not its own limit") {
  lone_job run{stint::seconds{0.2}};
  auto gen = run.join();
  CHECK_FAILS(stint::config_error, "needs a limit", (void)gen.section("never", stint::seconds{0}));
  {
    const auto long_one = gen.section("evaluation", stint::seconds{600});
    std::this_thread::sleep_for(stint::seconds{1});
    CHECK(gen.commit(run.stream, [] {}));
  }
  const auto short_one = gen.section("compiling", stint::seconds{0.1});
  CHECK(run.fatal.get_future().get().c_str() ==
        doctest::Contains{"overran the section 'compiling'"});
}

TEST_CASE("while storage stalls, training goes on and each save that is skipped is logged") {
  struct stalling_store : stint::directory_store {
    std::shared_future<void> back;

    bool create_streaming(const std::string& key, std::span<const std::byte> bytes,
                          const stint::arrival& await) const {
      back.wait();
      return directory_store::create_streaming(key, bytes, await);
    }
  };
  const test::scratch_dir dir;
  test::event_collector events;
  std::promise<void> comes_back;
  stint::options setup;
  setup.run_store = stalling_store{dir.store(), comes_back.get_future().share()};
  setup.checkpoint_every = 1;
  setup.heartbeat_timeout = stint::seconds{2};
  setup.on_event = events.sink();
  std::array<float, 4> weights{};
  stint::state state;
  state.add("weights", weights);
  stint::cpu::stream stream;
  stint::job<stint::host>{setup}.run([&](auto& gen) {
    gen.restore(state);
    while (gen.steps_remain(50)) gen.commit(stream, [&] { ++weights[0]; });
    CHECK(std::ranges::count(events.values_of("status"), "skipped") == 49);
    CHECK(std::ranges::count(events.values_of("status"), "durable") == 0);
    comes_back.set_value();
  });
  CHECK(stint::list_checkpoints(dir.store()).back().at.step == 50);
}

TEST_CASE("master weights with stochastic rounding resume bit for bit") {
  const auto train_to = [](const test::scratch_dir& dir, std::int64_t steps) {
    std::array<float, 64> master{};
    std::array<float, 64> rounded{};
    std::minstd_rand random{1};
    stint::state state;
    state.add("master", master);
    state.add("rounded", rounded);
    state.add_small("random", random);
    stint::options setup;
    setup.run_dir = dir.path();
    stint::cpu::stream stream;
    const auto update = [&] {
      for (std::size_t i = 0; i < master.size(); ++i) {
        master[i] += 0.37F - 0.01F * rounded[i];
        rounded[i] = std::floor(master[i] + std::uniform_real_distribution<float>{}(random));
      }
    };
    stint::job<stint::host>{setup}.run([&](auto& gen) {
      gen.restore(state);
      while (gen.steps_remain(steps)) gen.commit(stream, update);
    });
    return std::pair{master, rounded};
  };
  const test::scratch_dir whole;
  const test::scratch_dir interrupted;
  const auto expected = train_to(whole, 20);
  CHECK((train_to(interrupted, 7) != expected));
  CHECK((train_to(interrupted, 20) == expected));
  CHECK(stint::summarise(stint::read_events(interrupted.store()).events).repeated_steps == 0);
}

TEST_CASE("work that no abort ends goes to the handler") {
  lone_job run{stint::seconds{0.2}};
  auto gen = run.join();
  std::string cause;
  run.stream.enqueue([&] { cause = run.fatal.get_future().get(); });
  CHECK_THROWS_AS(gen.commit(run.stream, [] {}), stint::fatal_error);
  CHECK(cause.c_str() == doctest::Contains{"did not end"});
  CHECK_FAILS(stint::fatal_error, "did not end", run.job->join());
}

TEST_CASE("an abort that hangs goes to the handler once, and is logged") {
  lone_job run;
  std::latch stuck{1};
  auto gen = run.join();
  const auto watch = gen.watch({"NVSHMEM", [] { return "broken"; }, [&] { stuck.wait(); }});
  CHECK_FAILS(stint::fatal_error, "abort of NVSHMEM did not return", gen.commit(run.stream, [] {}));
  CHECK(run.fatal.get_future().get() == "the abort of NVSHMEM did not return");
  const auto logged = stint::read_events(run.dir.store()).events;
  CHECK(std::ranges::count(logged, "fatal", &stint::event::name) == 1);
  stuck.count_down();
}

TEST_SUITE_END();

TEST_CASE("a reader hears of each checkpoint, and a pin from the callback keeps it") {
  const test::scratch_dir dir;
  std::vector<stint::checkpoint_info> heard;
  stint::options setup;
  setup.run_dir = dir.path();
  setup.keep_checkpoints = 2;
  setup.on_durable = [&](const stint::checkpoint_info& saved) {
    if (heard.empty()) CHECK(stint::pin_checkpoint(dir.store(), saved.key));
    heard.push_back(saved);
  };
  CHECK_FALSE(stint::await_checkpoint(dir.store(), {}, stint::seconds{0}));
  std::int64_t counter = 0;
  stint::state state;
  state.add_small("counter", counter);
  stint::cpu::stream stream;
  for (int last = 1; last <= 5; ++last) {
    auto reader = std::async(std::launch::async, [&, seen = stint::version{last - 1, last - 1}] {
      return stint::await_checkpoint(dir.store(), seen, stint::seconds{60}).value().at.step;
    });
    stint::job<stint::host>{setup}.run([&](auto& gen) {
      gen.restore(state);
      while (gen.steps_remain(last)) gen.commit(stream, [&] { counter += 10; });
    });
    CHECK(reader.get() == last);
  }
  REQUIRE(heard.size() == 5);
  CHECK_FALSE(stint::pin_checkpoint(dir.store(), heard[1].key));
  stint::load_pretrained(state, dir.store(), heard[0].key);
  CHECK(counter == 10);
}

TEST_CASE("a sampler leaves out exactly the skipped places, whatever the batch size") {
  stint::sampler plain{100, 1};
  auto expected = plain.next(300, {});
  std::vector<stint::flat_range> skipped;
  for (const stint::flat_range each :
       {stint::flat_range{90, 110}, {0, 3}, {110, 120}, {121, 122}}) {
    skipped = stint::detail::with_range(skipped, each);
  }
  REQUIRE(skipped.size() == 3);
  for (const auto& [begin, end] : {skipped[2], skipped[1], skipped[0]}) {
    expected.erase(expected.begin() + begin, expected.begin() + end);
  }
  expected.resize(210);
  for (const int batch : {1, 7, 30, 210}) {
    stint::state state;
    stint::sampler order{100, 1};
    order.add_to(state);
    *stint::detail::state_access::of(state).skipped_samples = skipped;
    std::vector<std::uint64_t> dealt;
    while (dealt.size() < expected.size()) {
      for (const auto each : stint::sampler{order}.next(batch, {0, 2})) dealt.push_back(each);
      for (const auto each : order.next(batch, {1, 2})) dealt.push_back(each);
    }
    CHECK(dealt == expected);
  }
}

TEST_CASE("of a reader that pins and retention that deletes, never both succeed") {
  const test::scratch_dir dir;
  const stint::any_store run = dir.store();
  for (int round = 0; round < 100; ++round) {
    const auto key = stint::detail::checkpoint_key({1, round});
    run.create(key + "/manifest.json", {});
    std::latch start{2};
    auto pinned = std::async(std::launch::async, [&] {
      start.arrive_and_wait();
      return stint::pin_checkpoint(run, key);
    });
    start.arrive_and_wait();
    const bool is_condemned = stint::detail::try_mark_for_deletion(run, key);
    REQUIRE_FALSE((pinned.get() && is_condemned));
  }
}
