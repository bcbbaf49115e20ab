#include <sys/wait.h>

#include <csignal>
#include <latch>
#include <limits>
#include <random>
#include <set>

#include <stint/testing/communicator_checks.hpp>
#include "comm_traffic.hpp"
#include "on_hosts.hpp"
#include "support.hpp"

using stint::regroup;
using test::on_hosts;

namespace {

template <class T>
std::vector<T> noise(int rank, std::size_t count) {
  std::mt19937 random{static_cast<unsigned>(rank)};
  // The standard's real distribution uses long double, which aarch64 has only in software.
  const auto draw = [&] { return static_cast<float>(random()) * 0x1p-31F - 1; };
  std::vector<T> data(count);
  for (auto& each : data) each = static_cast<T>(draw() / 3);
  return data;
}

template <class T>
std::vector<T> sum_of_noise(stint::host& comm, std::size_t count) {
  auto data = noise<T>(comm.rank(), count);
  stint::cpu::stream stream;
  comm.all_reduce(data, stream);
  comm.wait();
  return data;
}

/// The different results that the ranks of all those layouts get.
std::set<std::vector<float>> sums_on(const std::vector<std::string>& layouts, std::size_t count) {
  std::mutex mutex;
  std::set<std::vector<float>> sums;
  for (const auto& layout : layouts) {
    on_hosts(layout, [&](stint::host& comm) {
      const auto sum = sum_of_noise<float>(comm, count);
      const std::scoped_lock lock{mutex};
      sums.insert(sum);
    });
  }
  return sums;
}

/// The root mean square of the error in a sum of noise.
template <class T>
double rounding_error(const std::string& layout, std::size_t count) {
  double squares = 0;
  on_hosts(layout, [&](stint::host& comm) {
    const auto sum = sum_of_noise<T>(comm, count);
    if (comm.rank() != 0) return;
    std::vector<double> exact(count);
    for (int rank = 0; rank < comm.size(); ++rank) {
      const auto terms = noise<T>(rank, count);
      for (std::size_t i = 0; i < count; ++i) exact[i] += static_cast<float>(terms[i]);
    }
    for (std::size_t i = 0; i < count; ++i) {
      squares += std::pow(static_cast<float>(sum[i]) - exact[i], 2);
    }
  });
  return std::sqrt(squares / static_cast<double>(count));
}

constexpr std::size_t small_bytes = 4096;
constexpr std::size_t large_bytes = std::size_t{3} << 20U;

}  // namespace

TEST_SUITE_BEGIN("comm");

TEST_CASE("the host backend conforms in shared memory, over TCP and on both") {
  for (const std::string hosts : {"a", "aa", "aaa", "ab", "abcd", "ababc"}) {
    on_hosts(hosts, [&](stint::host& comm) {
      CAPTURE(hosts);
      CHECK_NOTHROW(stint::testing::check_collectives(comm));
    });
  }
}

TEST_CASE("the host backend conforms on uneven and interleaved hosts and domains") {
  for (const std::string layout : {"a1b2c1d2", "a1b2c1a1b2a1d2", "a1bc1bd"}) {
    on_hosts(layout, [&](stint::host& comm) {
      CAPTURE(layout);
      CHECK_NOTHROW(stint::testing::check_collectives(comm));
    });
  }
}

TEST_CASE("the host backend can be aborted") {
  on_hosts("aab", [](stint::host& comm) { CHECK_NOTHROW(stint::testing::check_abort(comm)); });
}

TEST_CASE("all-reduce is right on random layouts, and in groups that are too wide for one step") {
  std::vector<std::string> layouts{"abcdefghijk", "aaaaabaaaaa", "a1b1c1d1e1f1g1h1i1j2j2"};
  std::mt19937 random{5};
  while (layouts.size() < 15) layouts.push_back(test::random_layout(random, 12));
  for (const auto& layout : layouts) {
    on_hosts(layout, [&](stint::host& comm) {
      CAPTURE(layout);
      stint::cpu::stream stream;
      for (const std::size_t count : {1U, 2048U, 2049U, 70'001U}) {
        // Each rank sets a bit of its own, so a term that is lost or repeated shows.
        std::vector<std::uint64_t> data(count);
        std::vector<std::uint64_t> expected(count);
        for (std::size_t i = 0; i < count; ++i) {
          data[i] = (i + 1) << comm.rank();
          expected[i] = ((i + 1) << comm.size()) - (i + 1);
        }
        comm.all_reduce(data, stream);
        comm.wait();
        CHECK(data == expected);
      }
    });
  }
}

TEST_CASE("sums have the same bits on every rank and in every run") {
  for (const std::size_t count : {100U, 300'000U}) {
    for (const std::string layout : {"aaaaaaaaa", "abcdefghi", "abcabcaab", "a1b2c1d2a1b2e3a1a1"}) {
      CAPTURE(layout);
      CHECK(sums_on({layout, layout}, count).size() == 1);
    }
  }
}

TEST_CASE("ranks that are all equally far apart add as those of one host do") {
  CHECK(sums_on({"aaaaaaaaa", "abcdefghi"}, 300'000).size() == 1);
  for (const std::size_t count : {100U, 300'000U}) {
    CHECK(sums_on({"aaaa", "a1a2a1a2", "abcd", "a1b1c1d1", "a1b2c3d4"}, count).size() == 1);
  }
}

TEST_CASE("a split keeps its ranks' hosts and domains") {
  const auto with_domains = sums_on({"a1b2c1d2a1"}, 1000);
  REQUIRE(with_domains != sums_on({"abcda"}, 1000));
  on_hosts("a1e3b2c1e3d2a1", [&](stint::host& comm) {
    const bool is_left_out = comm.rank() == 1 || comm.rank() == 4;
    auto group = comm.split(is_left_out ? 1 : 0, 0);
    if (!is_left_out) CHECK(with_domains.contains(sum_of_noise<float>(group, 1000)));
  });
}

TEST_CASE_TEMPLATE("16-bit sums lose no more across racks than on one host", T, stint::bfloat16,
                   stint::float16) {
  for (const std::size_t count : {8000U, 50'000U}) {
    const double on_one_host = rounding_error<T>("aaaaaaaa", count);
    CHECK(on_one_host > 0);
    CHECK(rounding_error<T>("a1b2c1d2a1b2c1a1", count) <= on_one_host);
  }
}

TEST_CASE("on two racks of two hosts, all-reduce crosses with fewer bytes and rounds than a ring") {
  const auto layout = test::layout_of("a1b2c1d2a1b2c1d2a1b2c1d2a1b2c1d2");
  const auto tree = test::traffic::of(layout, large_bytes);
  const auto ring = test::traffic::of_flat(layout, large_bytes);
  CHECK(tree.across(test::domains).most_bytes_out == large_bytes);
  CHECK(ring.across(test::domains).most_bytes_out == large_bytes * 30 / 16);
  CHECK(tree.across(test::domains).rounds == 2);
  CHECK(ring.across(test::domains).rounds == 4);
  CHECK(tree.across(test::hosts).most_bytes_out == large_bytes * 6 / 4);
  CHECK(ring.across(test::hosts).most_bytes_out == large_bytes * 30 / 16);
  CHECK(tree.across(test::hosts).rounds == 4);
  CHECK(ring.across(test::hosts).rounds == 8);

  const auto small_tree = test::traffic::of(layout, small_bytes);
  const auto small_ring = test::traffic::of_flat(layout, small_bytes);
  CHECK(small_tree.across(test::domains).most_bytes_out == small_bytes);
  CHECK(small_ring.across(test::domains).most_bytes_out == small_bytes * 30 / 16);
  CHECK(small_tree.across(test::domains).rounds == 1);
  CHECK(small_ring.across(test::domains).rounds == 4);
  CHECK(small_tree.across(test::hosts).most_bytes_out == small_bytes * 2);
  CHECK(small_tree.across(test::hosts).rounds == 3);
  CHECK(small_ring.across(test::hosts).rounds == 8);
}

TEST_CASE("a host that has lost a rank sends no more than a whole one") {
  const auto layout = test::layout_of("abababa");
  for (const auto bytes : {small_bytes, large_bytes}) {
    CHECK(test::traffic::of(layout, bytes).across(test::hosts).most_bytes_out == bytes);
  }
  CHECK(test::traffic::of_flat(layout, small_bytes).across(test::hosts).most_bytes_out ==
        small_bytes * 3 * 4);
}

TEST_CASE("on any layout, all-reduce crosses each boundary with the fewest bytes possible") {
  std::mt19937 random{7};
  for (int round = 0; round < 100; ++round) {
    const auto text = test::random_layout(random, 24);
    CAPTURE(text);
    const auto layout = test::layout_of(text);
    const auto tree = test::traffic::of(layout, large_bytes);
    const auto ring = test::traffic::of_flat(layout, large_bytes);
    const auto small = test::traffic::of(layout, small_bytes);
    const auto small_flat = test::traffic::of_flat(layout, small_bytes);
    for (const auto boundary : {test::hosts, test::domains}) {
      const auto ours = tree.across(boundary);
      const auto theirs = ring.across(boundary);
      // All sides but one must send their sum, and get the result.
      CHECK(ours.bytes == 2 * (ours.sides - 1) * large_bytes);
      CHECK(ours.bytes <= theirs.bytes);
      CHECK(ours.rounds <= theirs.rounds);
      CHECK(ours.most_bytes_out < 2 * large_bytes);
    }
    CHECK(small.across(test::domains).rounds <= small_flat.across(test::domains).rounds);
  }
}

TEST_CASE("a ring enters each domain once") {
  const stint::detail::rank_tree tree{0, test::layout_of("a1b2cd1a1eb2")};
  CHECK(tree.ring() == std::vector{0, 4, 3, 1, 6, 2, 5});
}

TEST_CASE("among a thousand hosts, a rank has few peers and an all-reduce few rounds") {
  std::vector<stint::detail::rank_location> layout;
  while (layout.size() < 1000) layout.push_back({std::to_string(layout.size())});
  const stint::detail::rank_tree tree{0, layout};
  std::set<int> peers;
  for (std::size_t piece = 0; piece < tree.period(); ++piece) {
    const auto role = tree.role_for(piece);
    peers.insert(role.children.begin(), role.children.end());
    if (role.parent) peers.insert(*role.parent);
  }
  CHECK(peers.size() <= 64);
  layout.resize(200);
  CHECK(test::traffic::of(layout, small_bytes).across(test::hosts).rounds == 5);
}

TEST_CASE("one rank's abort fails the all-reduce of every rank of a tree, before any deadline") {
  for (const std::size_t count : {1U, 1'000'000U}) {
    for (const int quitter : {0, 3, 6}) {
      std::latch warmed_up{7};
      on_hosts("a1b2c1d2a1b2c1", [&](stint::host& comm) {
        auto data = sum_of_noise<float>(comm, count);
        warmed_up.arrive_and_wait();
        stint::cpu::stream stream;
        if (comm.rank() == quitter) return comm.abort();
        comm.all_reduce(data, stream);
        CHECK_FAILS(regroup, "lost rank", comm.wait());
      });
    }
  }
}

TEST_CASE("a rank hears that its parent has failed in their first all-reduce") {
  // Rank 0 sums for rank 1 and fails on the call of rank 2, so it never has a result to pass on.
  std::latch failed{1};
  on_hosts("aab", [&](stint::host& comm) {
    stint::cpu::stream stream;
    std::vector<float> data(8);
    if (comm.rank() == 2) {
      comm.send(data, 0, stream);
      return failed.wait();
    }
    comm.all_reduce(data, stream);
    if (comm.rank() == 0) {
      CHECK_FAILS(stint::config_error, "where rank 2 called send", comm.wait());
      return;
    }
    CHECK_FAILS(regroup, "lost rank 0", comm.wait());
    failed.count_down();
  });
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

TEST_SUITE_END();
