// The checksums of state without a replica, and the replay of a step with a spike.
#include <random>

#include <stint/device/digest.hpp>
#include <stint/health/detail/checksum_budget.hpp>
#include <stint/health/detail/interfaces.hpp>
#include <stint/health/detail/spike_detector.hpp>
#include <stint/health/detail/state_checksums.hpp>

#include "harness.hpp"

TEST_SUITE_BEGIN("corruption");

namespace {

/// Host memory that the library has to treat as a GPU's, with or without a digest kernel.
struct remote_memory : stint::cpu {
  using kernel = void (*)(const stint::detail::digest_terms&, std::uint64_t*, stream&);

  static remote_memory for_local_rank(int /*local_rank*/) { return {}; }
  kernel digests() const { return has_kernel ? kernel{stint::detail::add_terms} : nullptr; }

  bool has_kernel = true;
};

/// This rank's part of a tensor that is divided among the ranks.
struct shard {
  shard(test::component_host& host, const char* name, int rank, int ranks, std::int64_t count)
      : values(static_cast<std::size_t>(count)) {
    host.state.add(
        name, stint::view{values},
        {{ranks * count}, stint::flat_range{rank * count, (rank + 1) * count}, {"data"}});
  }

  std::vector<std::int32_t> values;
};

stint::component_list watching(const stint::health_options& setup) {
  return test::both(stint::components::health({.checks = {.depth = stint::check_depth::none},
                                               .monitor_interval = stint::seconds{0}}),
                    stint::components::corruption(setup));
}

stint::remedy verdict_on(const test::component_host& host) {
  return host.job->find<stint::detail::health_service>()->verdict();
}

/// Commits a step, in as many generations as that takes. Gives their number.
int attempts_at(test::component_host& host, const std::function<stint::step_report(int)>& report) {
  for (int attempt = 1;; ++attempt) try {
      host.step(report(attempt));
      return attempt;
    } catch (const stint::regroup&) {
      CHECK(host.restore(host.gen->number() + 1) == stint::restored_from::own_memory);
    }
}

/// Three ranks make enough steps to know their numbers, each of which is 1 or 2.
void after_calm_steps(const std::function<void(test::component_host&, int)>& body,
                      const stint::health_options& setup = {}) {
  test::on_hosts_with(3, watching(setup), [&](test::component_host& host, int rank) {
    host.restore(1);
    for (int i = 0; i < 40; ++i) {
      const double value = 1 + i % 2;
      host.step({.loss = value, .metrics = {value}, .local_loss = value});
    }
    body(host, rank);
  });
}

}  // namespace

TEST_CASE("a flipped bit in a shard is undone from the snapshot before it, on any kind of device") {
  std::optional<remote_memory> gpu;
  SUBCASE("the CPU") {}
  SUBCASE("a GPU's digests") { gpu = remote_memory{}; }
  SUBCASE("a GPU without the kernel") { gpu = remote_memory{{}, false}; }
  auto parts = test::both(watching({.checksum_budget = 1}), stint::components::snapshots({}));
  test::on_hosts_with(2, parts += test::saving_every(5), [&](test::component_host& host, int rank) {
    if (gpu) host.job->device = std::make_shared<stint::detail::device_copier<remote_memory>>(*gpu);
    const shard other{host, "other", rank, 2, 10};
    shard moments{host, "moments", rank, 2, 1000};
    host.restore(1);
    for (int i = 0; i < 5; ++i) {
      host.job->saves.await_snapshot();
      host.step();
    }
    if (rank == 1) moments.values[999] ^= 4;
    CHECK_FAILS(stint::regroup, "'moments' changed in memory after step 5", host.step());
    CHECK(host.weights[0] == 5);
    CHECK(test::saved_steps(host) == std::vector<std::int64_t>{5});

    // The checkpoint may have copied the flip.
    CHECK(host.restore(2) == stint::restored_from::snapshot);
    CHECK(host.job->timeline.checkpoints().empty());
    CHECK(host.weights[0] == 4);
    CHECK(moments.values[999] == 0);
    host.steps(2);
    CHECK(verdict_on(host) == (rank == 1 ? stint::remedy::restart : stint::remedy::ignore));
    host.release_state();
    test::saved_steps(host);
    host.job->saves.await_snapshot();
  });
}

TEST_CASE("a change that recurs in the repeated step is the program's, and blames no host") {
  const auto parts = test::both(watching({}), test::saving_every(2));
  test::on_hosts_with(2, parts, [](test::component_host& host, int rank) {
    shard moments{host, "moments", rank, 2, 1000};
    host.restore(1);
    host.steps(3);
    test::saved_steps(host);
    moments.values[0] += rank;
    CHECK_THROWS_AS(host.step(), stint::regroup);
    CHECK(host.restore(2) == stint::restored_from::checkpoint);
    host.step();
    moments.values[0] += rank;
    CHECK_FAILS(stint::config_error, "'moments' changed outside `commit`, as they did before",
                host.step());
    CHECK(host.events.values_of("check").empty());
  });
}

TEST_CASE("the background passes find a flip in a state that is too large for the budget") {
  bool has_snapshots = false;
  SUBCASE("with a first pass of their own") {}
  SUBCASE("with a snapshot's checksums") { has_snapshots = true; }
  const auto parts = stint::components::snapshots({});
  test::on_hosts_with(1, parts, [&](test::component_host& host, int rank) {
    shard moments{host, "moments", rank, 1, (1 << 20) + 1000};
    host.restore(1);
    stint::detail::state_checksums checksums{*host.job, 1e-9};
    const auto window = [&](bool flips) {
      host.job->saves.await_snapshot();
      host.step();
      checksums.begin(*host.gen, has_snapshots, false);
      host.release_state();
      std::this_thread::sleep_for(stint::seconds{0.01});
      if (flips) moments.values.back() ^= 1;
      std::this_thread::sleep_for(stint::seconds{0.03});
      return checksums.changed(host.gen->state());
    };
    // A busy machine may let any number of steps pass unchecked.
    do {
      CHECK(window(false).empty());
    } while (checksums.coverage() == 0);
    std::set<std::string> found;
    while (found.empty()) found = window(true);
    CHECK(found == std::set<std::string>{"moments"});
    host.job->saves.await_snapshot();
  });
}

TEST_CASE("passes that the program waits for get the budget, and hidden ones a tenth of a step") {
  using stint::seconds;
  stint::detail::checksum_budget budget{0.002};
  CHECK(budget.exposed_bytes() == 0);
  budget.note_window(seconds{1}, seconds{0});
  budget.note_pass(10'000'000'000, seconds{1});
  CHECK(budget.exposed_bytes() == doctest::Approx{2e7});
  CHECK(budget.overlapped_bytes() == doctest::Approx{1.02e9});
  budget.note_window(seconds{1}, seconds{4});
  CHECK(budget.overlapped_bytes() == doctest::Approx{8e7});
  budget.note_window(seconds{100}, seconds{100});
  CHECK(budget.exposed_bytes() == doctest::Approx{2e7});
}

TEST_CASE("spikes are rare in noise of any kind, and a falling loss has none") {
  const auto spikes_in = [](const std::function<double(int)>& series) {
    stint::detail::spike_detector detector;
    int spikes = 0;
    for (int step = 0; step < 50'000; ++step) {
      const auto value = series(step);
      spikes += detector.is_spike(value) ? 1 : 0;
      detector.add(value);
    }
    return spikes;
  };
  std::mt19937_64 chance{1};  // NOLINT(cert-msc32-c,cert-msc51-cpp)
  CHECK(spikes_in([&](int) { return std::normal_distribution{}(chance); }) == 0);
  CHECK(spikes_in([&](int) { return std::lognormal_distribution{}(chance); }) < 25);
  CHECK(spikes_in([](int step) { return 10.0 / (1 + step); }) == 0);
  CHECK(spikes_in([](int step) { return step < 1000 ? 3.0 : 4.0; }) == 0);
  CHECK(spikes_in([](int step) { return step % 1000 == 999 ? 3 : 2 + step % 2 / 10.0; }) == 50);
}

TEST_CASE("a spike that recurs is the data's, and is applied once") {
  after_calm_steps([](test::component_host& host, int rank) {
    const auto report = [&](int) { return stint::step_report{.loss = 1, .metrics = {50}}; };
    CHECK(attempts_at(host, report) == 2);
    CHECK(host.weights[0] == 41);
    if (rank == 0) CHECK(host.events.values_of("cause") == std::vector<std::string>{"data"});
    CHECK(verdict_on(host) == stint::remedy::ignore);
  });
}

TEST_CASE("a spike that does not recur is held against the one rank whose loss has changed") {
  after_calm_steps([](test::component_host& host, int rank) {
    CHECK(attempts_at(host, [&](int attempt) {
            return stint::step_report{.loss = attempt == 1 ? 50 : 1,
                                      .local_loss = attempt == 1 && rank == 2 ? 50 : 1};
          }) == 3);
    CHECK(host.weights[0] == 41);
    CHECK(verdict_on(host) == (rank == 2 ? stint::remedy::restart : stint::remedy::ignore));
  });
}

TEST_CASE("steps that are not deterministic blame nobody") {
  int random_ranks = 0;
  SUBCASE("on all ranks") { random_ranks = 3; }
  SUBCASE("on one rank") { random_ranks = 1; }
  after_calm_steps([&](test::component_host& host, int rank) {
    attempts_at(host, [&](int attempt) {
      return stint::step_report{.loss = attempt == 1 ? 50 : 1,
                                .local_loss = rank < random_ranks ? 1.0 / attempt : 1};
    });
    if (rank == 0) CHECK(host.events.values_of("cause") == std::vector<std::string>{"unknown"});
    CHECK(verdict_on(host) == stint::remedy::ignore);
  });
}

TEST_CASE("three steps in a row are replayed at most, and none that is skipped") {
  after_calm_steps([](test::component_host& host, int /*rank*/) {
    CHECK(attempts_at(host, [](int) { return stint::step_report{.loss = 9, .skip = true}; }) == 1);
    std::vector<int> attempts;
    for (const double loss : {1e2, 1e4, 1e6, 1e8})
      attempts.push_back(attempts_at(host, [&](int) { return stint::step_report{.loss = loss}; }));
    CHECK(attempts == std::vector{2, 2, 2, 1});
  });
}

TEST_CASE("replays can be turned off") {
  after_calm_steps(
      [](test::component_host& host, int /*rank*/) {
        CHECK(attempts_at(host, [](int) { return stint::step_report{.loss = 50}; }) == 1);
      },
      {.replay_spikes = false});
}

TEST_CASE("a spike that a flipped bit in a replica causes is not taken for the data's") {
  after_calm_steps([](test::component_host& host, int rank) {
    host.release_state();
    if (rank == 1) host.weights[2] = 1e6;
    CHECK_FAILS(stint::regroup, "is replayed", host.step({.loss = 50}));
    host.restore(2);
    CHECK_FAILS(stint::regroup, "different digests", host.step({.loss = 50}));
    CHECK(host.weights[0] == 40);
    if (rank == 0) CHECK(host.events.values_of("cause") == std::vector<std::string>{"hardware"});
  });
}

TEST_SUITE_END();
