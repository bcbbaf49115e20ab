#include <sys/wait.h>

#include <csignal>
#include <latch>
#include <limits>
#include <random>

#include <stint/comm/detail/succession.hpp>

#include "comm_conformance.hpp"

using stint::regroup;

namespace {

/// One rank for each letter of `hosts`. Ranks with the same letter share memory.
void on_hosts(const std::string& hosts, const std::function<void(stint::host&)>& body,
              stint::seconds timeout = stint::seconds{60}) {
  const test::scratch_dir dir;
  const auto size = static_cast<int>(hosts.size());
  test::on_ranks(size, [&](int rank) {
    auto setup = stint::bootstrap_through(dir.store(), rank, size);
    setup.host = hosts.substr(static_cast<std::size_t>(rank), 1);
    setup.timeout = timeout;
    stint::host comm{setup};
    body(comm);
  });
}

}  // namespace

TEST_SUITE_BEGIN("comm");

TEST_CASE("the host backend conforms in shared memory, over TCP and on both") {
  for (const std::string hosts : {"a", "aa", "aaa", "ab", "abcd", "ababc"}) {
    on_hosts(hosts, [&](stint::host& comm) {
      CAPTURE(hosts);
      test::conformance{comm}.run();
    });
  }
}

TEST_CASE("sums have the same bits on every rank and in every run") {
  for (const std::size_t count : {100U, 300'000U}) {
    std::mutex mutex;
    std::vector<std::vector<float>> sums;
    for (const char* hosts : {"aaaaaaaaa", "aaaaaaaaa", "abcdefghi"}) {
      on_hosts(hosts, [&](stint::host& comm) {
        std::mt19937 random{static_cast<unsigned>(comm.rank())};
        std::vector<float> data(count);
        std::ranges::generate(data, [&] { return std::normal_distribution<float>{}(random); });
        stint::cpu::stream stream;
        comm.all_reduce(data, stream);
        comm.wait();
        const std::scoped_lock lock{mutex};
        sums.push_back(data);
      });
    }
    CHECK(std::ranges::count(sums, sums.front()) == 27);
  }
}

TEST_CASE("a call returns at once, and runs in its stream's order and in the order of calls") {
  on_hosts("aa", [](stint::host& comm) {
    stint::cpu::stream held;
    stint::cpu::stream free;
    std::promise<void> gate;
    std::array first{0};
    std::array second{5};
    held.enqueue([&] {
      gate.get_future().wait();
      first = {comm.rank() + 1};
    });
    comm.all_reduce(first, held);
    comm.all_reduce(second, comm.rank() == 0 ? free : held);
    held.enqueue([&] { first[0] *= 10; });
    gate.set_value();
    held.synchronize();
    comm.wait();
    CHECK(first[0] == 30);
    CHECK(second[0] == 10);
  });
}

TEST_CASE("abort frees a blocked call, and later calls do nothing") {
  for (const char* hosts : {"aa", "ab"}) {
    std::latch aborted{1};
    on_hosts(hosts, [&](stint::host& comm) {
      if (comm.rank() == 1) return aborted.wait();
      stint::cpu::stream stream;
      std::vector<float> data(4'000'000);
      comm.all_reduce(data, stream);
      const std::jthread other{[&] { comm.abort(); }};
      CHECK_FAILS(regroup, "aborted", comm.wait());
      comm.barrier(stream);
      stream.synchronize();
      CHECK_FAILS(regroup, "aborted", comm.wait());
      aborted.count_down();
    });
  }
}

TEST_CASE("a rank that never calls is named at the deadline") {
  std::latch timed_out{1};
  const auto body = [&](stint::host& comm) {
    if (comm.rank() == 1) return timed_out.wait();
    stint::cpu::stream stream;
    comm.barrier(stream);
    CHECK_FAILS(regroup, "barrier timed out waiting for rank 1", comm.wait());
    timed_out.count_down();
  };
  on_hosts("aa", body, stint::seconds{0.2});
}

TEST_CASE("a process that is killed in a collective is an error for its peer, never a signal") {
  for (const std::string other_host : {"a", "b"}) {
    const test::scratch_dir dir;
    const pid_t victim = ::fork();
    auto setup = stint::bootstrap_through(dir.store(), victim == 0 ? 1 : 0, 2);
    setup.host = victim == 0 ? other_host : "a";
    stint::host comm{setup};
    stint::cpu::stream stream;
    std::vector<float> data(2'000'000);
    const auto train = [&] {
      for (int step = 0; step < 1000; ++step) {
        comm.all_reduce(data, stream);
        if (victim != 0 && step == 3) ::kill(victim, SIGKILL);
        comm.wait();
      }
    };
    if (victim == 0) std::_Exit(stint::guarded_main(train));
    CHECK_FAILS(regroup, "lost rank 1 in all_reduce", train());
    ::waitpid(victim, nullptr, 0);
  }
}

TEST_CASE("ranks that disagree get an error that shows both calls") {
  std::latch failed{1};
  on_hosts("aa", [&](stint::host& comm) {
    stint::cpu::stream stream;
    std::vector<float> data(8);
    if (comm.rank() == 0) {
      comm.broadcast(data, 0, stream);
      return failed.wait();
    }
    comm.all_reduce(data, stream);
    CHECK_FAILS(stint::config_error,
                "all_reduce(8 F32, sum) where rank 0 called broadcast(8 F32, root 0)", comm.wait());
    failed.count_down();
  });
}

TEST_CASE("a communicator is derived only from one parent, with its ranks in order") {
  using stint::detail::parent_offer;
  using way = stint::detail::succession::way;
  const auto plan = [](std::vector<parent_offer> offers) {
    for (auto& each : offers) each = parent_offer::from(each.text());
    return stint::detail::plan_succession(offers);
  };
  CHECK(plan({{7, 5, 1}, {7, 5, 2}}).excluded == std::vector{0, 2, 4});
  CHECK(plan({{7, 3, 0}, {7, 3, 1}}).by == way::shrink);
  CHECK(plan({{7, 3, 2}, {7, 3, 0}}).by == way::create);
  CHECK(plan({{7, 3, 0}, {6, 3, 0}}).by == way::create);
  CHECK(plan({{7, 3, 0}, {}}).by == way::create);
  CHECK(plan({{7, 2, 0}, {7, 2, 0}}).by == way::create);

  const parent_offer newcomer{.can_grow = true};
  const parent_offer stays{7, 2, 0, true};
  CHECK(plan({stays, stays, newcomer}).by == way::grow);
  CHECK(plan({stays, stays, {}}).by == way::create);
  CHECK(plan({stays, newcomer, {7, 2, -1, true}}).by == way::create);
  CHECK(plan({{7, 2, 1, true}, {7, 2, -1, true}, newcomer}).by == way::create);
}

TEST_CASE("a fixed-point sum has the same bits however the ranks divide its terms") {
  constexpr std::int64_t terms = 11;
  constexpr std::size_t sums = 5000;
  constexpr std::size_t spoilt = 17;
  const stint::fixed_point format{terms, 1000};
  std::mt19937 random{1};
  std::vector<std::vector<float>> samples(terms, std::vector<float>(sums));
  for (auto& sample : samples) {
    for (auto& each : sample) {
      each =
          std::ldexp(std::uniform_real_distribution<float>{-1, 1}(random), 9 - int(random() % 60));
    }
  }
  samples[4][spoilt] = -2000;

  const auto sum_of = [&](stint::flat_range share) {
    std::vector<std::int64_t> total(sums);
    for (auto sample = share.begin; sample < share.end; ++sample) {
      for (std::size_t i = 0; i < sums; ++i)
        total[i] += format.encode(samples[std::size_t(sample)][i]);
    }
    return total;
  };
  const auto alone = sum_of({0, terms});
  for (std::size_t i = 0; i < sums; ++i) {
    long double expected = 0;
    for (const auto& sample : samples) expected += sample[i];
    REQUIRE(format.overflowed(alone[i]) == (i == spoilt));
    if (i == spoilt) continue;
    REQUIRE(std::abs(format.decode(alone[i]) - expected) <= terms * format.resolution());
  }
  for (const std::string hosts : {"aa", "aba", "aabb"}) {
    on_hosts(hosts, [&](stint::host& comm) {
      stint::cpu::stream stream;
      auto total = sum_of(stint::position{comm.rank(), comm.size()}.share_of(terms));
      comm.all_reduce(total, stream);
      comm.wait();
      CHECK(total == alone);
    });
  }
}

TEST_CASE("a fixed-point sum overflows exactly if one of its terms does") {
  using limits = std::numeric_limits<double>;
  for (const std::int64_t terms :
       {std::int64_t{1}, std::int64_t{2}, std::int64_t{12}, stint::fixed_point::most_terms}) {
    CAPTURE(terms);
    const stint::fixed_point format{terms, 3};
    for (const double edge : {4.0, -4.0}) {
      CHECK(format.decode(terms * format.encode(edge)) == static_cast<double>(terms) * edge);
      for (const double bad :
           {std::nextafter(edge, 2 * edge), edge * limits::infinity(), limits::quiet_NaN()}) {
        CHECK(std::isnan(format.decode(format.encode(bad) + (terms - 1) * format.encode(edge))));
        CHECK(format.overflowed(terms * format.encode(bad)));
      }
    }
    CHECK(format.encode(-0.6 * format.resolution()) == -1);
    CHECK(format.encode(0.4 * format.resolution()) == 0);
  }
  CHECK(stint::fixed_point{16, 1}.resolution() == 0x1p-53);
  for (const std::int64_t terms : {std::int64_t{0}, stint::fixed_point::most_terms + 1}) {
    CHECK_FAILS(stint::config_error, "terms", stint::fixed_point(terms, 1));
  }
  for (const double bound : {0.0, -1.0, limits::infinity(), limits::quiet_NaN()}) {
    CHECK_FAILS(stint::config_error, "bound", stint::fixed_point(1, bound));
  }
}

TEST_SUITE_END();
