// The ledger's slow steps: what counts as slow, and what it is put down to.
#include <random>

#include "metrics/scripted_log.hpp"

using doctest::Approx;
using test::scripted_log;

namespace {

constexpr scripted_log::step_times all_slow{1.3, 0.02, 0.18};
/// One rank of four takes half a second longer.
constexpr scripted_log::step_times one_slow{0.925, 0.395, 0.18};

double slow_seconds(const stint::run_summary& run) {
  double total = run.productive;
  for (const auto& [cause, lost] : run.badput) total += lost;
  CHECK(total == Approx(run.allocated));
  return run.badput.at("slow_steps") / 4;
}

}  // namespace

TEST_SUITE_BEGIN("slow_steps");

TEST_CASE("goodput is ideal time over wall time, wherever the best pace comes") {
  for (const int before : {0, 100, 200}) {
    scripted_log log;
    log.train(1 + before, {0.8, 0.02, 0.18}, {{"flops", 2.0}});
    log.train(100, all_slow, {{"flops", 2.0}});
    log.train(200 - before, {0.8, 0.02, 0.18}, {{"flops", 2.0}});
    const auto run = log.summary();
    CHECK(slow_seconds(run) == Approx(50));
    CHECK(run.goodput() == Approx(301.0 / 353));
    CHECK(run.mfu.value_or(0) * run.goodput() == Approx(2 * 301 / run.allocated));
    REQUIRE(run.slowdowns.size() == 1);
    CHECK(std::abs(run.slowdowns[0].first_step - (before + 2)) < 16);
    CHECK(std::abs(run.slowdowns[0].last_step - (before + 101)) < 16);
  }
}

TEST_CASE("slowness is put down to a rank, a link, the data or the whole job") {
  scripted_log log;
  log.train(97);
  std::string cause = "rank";
  std::string host;
  std::optional<std::int64_t> rank;
  SUBCASE("one rank") {
    log.train(96, one_slow, scripted_log::slowest(3));
    host = "b", rank = 3;
  }
  SUBCASE("both ranks of a host") {
    for (int i = 0; i < 96; ++i) log.train(1, {1.05, 0.27, 0.18}, scripted_log::slowest(i % 2));
    host = "a";
  }
  SUBCASE("a rank, in a log that names none") { log.train(96, one_slow); }
  SUBCASE("another rank in each step") {
    for (int i = 0; i < 96; ++i) log.train(1, one_slow, scripted_log::slowest(i % 4));
    cause = "data";
  }
  SUBCASE("communication") {
    log.train(96, {0.8, 0.02, 0.68});
    cause = "link";
  }
  SUBCASE("all ranks") {
    log.train(96, all_slow);
    cause = "job";
  }
  const auto run = log.summary();
  CHECK(run.slow_steps.at(cause) == Approx(4 * 48));
  REQUIRE(run.slowdowns.size() == 1);
  CHECK(run.slowdowns[0].host == host);
  CHECK(run.slowdowns[0].rank == rank);
}

TEST_CASE("the slowest stage of a pipeline is not blamed when all ranks slow down") {
  scripted_log log;
  log.train(97, {0.5, 0.4, 0.1}, scripted_log::slowest(3));
  log.train(96, {0.75, 0.6, 0.1}, scripted_log::slowest(3));
  CHECK(log.summary().slow_steps.at("job") == Approx(4 * 96 * 0.45));
}

TEST_CASE("one long step is lost time, and is put down to the rank that the others waited for") {
  scripted_log log;
  for (int i = 0; i < 100; ++i) log.train(1, {}, scripted_log::slowest(i % 4));
  log.train(1, {5.8, 15.02, 0.18}, scripted_log::slowest(0));
  for (int i = 0; i < 100; ++i) log.train(1, {}, scripted_log::slowest((i + 2) % 4));
  const auto run = log.summary();
  CHECK(slow_seconds(run) == Approx(20));
  CHECK(run.slowdowns.at(0).rank == 2);
}

TEST_CASE("other work is not slowness") {
  scripted_log log;
  const test::event_fields usual{{"flops", 10.0}, {"samples", 64.0}, {"work", 100.0}};
  log.train(100, {}, usual);
  auto changed = usual;
  SUBCASE("more FLOPs") { changed["flops"] = 15.0; }
  SUBCASE("a larger batch") { changed["samples"] = 96.0; }
  SUBCASE("more work") { changed["work"] = 150.0; }
  SUBCASE("another phase") { changed["phase"] = 1.0; }
  SUBCASE("a section") { changed["section.evaluation"] = 0.1; }
  SUBCASE("a wait for data, which has a line of its own") { changed["data_wait_s"] = 0.5; }
  SUBCASE("fewer ranks") { log.regroup(3, log.step); }
  SUBCASE("another program") { log.log("upgrade"); }
  log.train(100, all_slow, changed);
  CHECK(slow_seconds(log.summary()) == 0);
}

TEST_CASE("steps that are quick for a bad reason set no pace") {
  scripted_log log;
  log.train(100);
  SUBCASE("they are skipped") { log.train(100, {0.3, 0.02, 0.18}, {{"status", "skipped"}}); }
  SUBCASE("they are few") { log.train(20, {0.3, 0.02, 0.18}); }
  SUBCASE("a stall has overlapped their work") {
    log.train(100, {0.9, 0.02, 0.18}, {{"data_wait_s", 0.5}});
  }
  log.train(100);
  CHECK(slow_seconds(log.summary()) == 0);
}

TEST_CASE("jitter is not slowness, and does not hide it") {
  std::mt19937 random{1};  // NOLINT(bugprone-random-generator-seed)
  std::function<double()> noise;
  SUBCASE("normal, of 3%") {
    noise = [&] { return std::normal_distribution{0.0, 0.03}(random); };
  }
  SUBCASE("uniform, up to 30%") {
    noise = [&] { return std::uniform_real_distribution{-0.3, 0.3}(random); };
  }
  SUBCASE("exponential, of 5%") {
    noise = [&] { return std::exponential_distribution{20.0}(random); };
  }
  scripted_log log;
  const auto train = [&](int steps, double compute) {
    for (int i = 0; i < steps; ++i) log.train(1, {compute + noise(), 0.02, 0.18});
  };
  train(10'000, 0.8);
  CHECK(slow_seconds(log.summary()) < 0.001 * 10'000);
  train(1000, 1.1);
  CHECK(slow_seconds(log.summary()) == Approx(300).epsilon(0.15));
}

TEST_CASE("a run whose pace never settles is held to one that it has kept up") {
  scripted_log log;
  log.train(1);
  for (int i = 0; i < 8; ++i) log.train(16, {i % 2 == 0 ? 0.7 : 0.8, 0.02, 0.18});
  log.train(16, all_slow);
  CHECK(slow_seconds(log.summary()) == Approx(8));
}

TEST_CASE("slow steps that are abandoned count once, as repeated work") {
  scripted_log log;
  log.train(97);
  log.train(96, all_slow);
  log.lose(1);
  log.regroup(4, 97 + 32, "checkpoint");
  log.train(100);
  const auto run = log.summary();
  CHECK(slow_seconds(run) == Approx(16));
  CHECK(run.badput.at("repeated_work") == Approx(4 * 64 * 1.5));
}

TEST_CASE(
    "a run with ever more slowdowns has a summary of bounded size, which agrees with its log") {
  scripted_log log;
  log.train(1);
  std::vector<std::uint64_t> sizes;
  for (int round = 0; round < 3; ++round) {
    for (int i = 0; i < 70; ++i) {
      log.train(32);
      log.train(16, one_slow, scripted_log::slowest(i % 4));
    }
    stint::detail::update_summary(log.store(), {});
    sizes.push_back(log.store().size("events-summary").value_or(0));
  }
  CHECK(sizes[2] < sizes[1] + 2000);
  log.train(20, all_slow);
  const auto quick = stint::read_progress(log.store());
  const auto whole = stint::replay_run(log.store());
  CHECK(slow_seconds(whole.summary) == Approx(210 * 8 + 10));
  CHECK(quick.summary.badput == whole.summary.badput);
  CHECK(quick.summary.slow_steps == whole.summary.slow_steps);
  CHECK(quick.summary.slowdowns == whole.summary.slowdowns);
  CHECK(whole.summary.slowdowns.size() == 32);
  CHECK(whole.summary.slowdowns.back().last_step == log.step);
}

TEST_SUITE_END();
