// Jobs of one rank, in this process: what a generation does for traffic that it cannot see.
#include <atomic>
#include <cmath>
#include <latch>
#include <random>

#include "support.hpp"

using stint::regroup;

namespace {

struct lone_job {
  explicit lone_job(stint::seconds hang_timeout = stint::seconds{60}) {
    stint::options setup;
    setup.run_dir = dir.path();
    setup.hang_timeout = hang_timeout;
    setup.abort_timeout = stint::seconds{1};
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
