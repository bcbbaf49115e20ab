// The calls beyond the basic ones, where ranks disagree or a backend lacks them. The conformance
// checks have their results.
#include <latch>

#include "mailbox.hpp"
#include "on_hosts.hpp"
#include "support.hpp"

using stint::config_error;
using test::on_hosts;
using counts = std::vector<std::size_t>;

namespace {

/// Runs a job of two ranks on a backend that compares no sizes itself.
void for_three_steps(const std::function<void(test::mailbox&, stint::cpu::stream&)>& step) {
  const test::scratch_dir dir;
  test::on_ranks(2, [&](int /*thread*/) {
    stint::options setup;
    setup.run_dir = dir.path();
    setup.ranks = setup.min_ranks = 2;
    setup.bind = setup.tune_nccl = false;
    stint::state state;
    stint::cpu::stream stream;
    stint::job<test::mailbox>{setup}.run([&](auto& gen) {
      gen.restore(state);
      while (gen.steps_remain(3)) {
        step(gen.world(), stream);
        gen.world().wait();
        gen.commit(stream, [] {});
      }
    });
  });
}

/// Rank 0 sends 3 elements to rank 1, which expects so many, and nothing else moves.
void send_three(auto& comm, std::size_t expected, stint::cpu::stream& stream) {
  const bool sends = comm.rank() == 0;
  std::vector<float> in(sends ? 3 : 0);
  std::vector<float> out(sends ? 0 : expected);
  comm.all_to_all(in, counts{0, in.size()}, out, counts{out.size(), 0}, stream);
  comm.wait();
}

}  // namespace

TEST_SUITE_BEGIN("operations");

TEST_CASE("the host backend names a transfer whose ends disagree, even if one is empty") {
  for (const char* hosts : {"aa", "ab"}) {
    for (const auto& each :
         {std::pair{0U, "all_to_all: rank 0 sent 3 F32 where this rank expected nothing"},
          {5U, "all_to_all: rank 0 sent 3 F32 where this rank expected 5 F32"}}) {
      on_hosts(hosts, [&](stint::host& comm) {
        stint::cpu::stream stream;
        if (comm.rank() == 0) {
          stint::detail::exception_from([&] { send_three(comm, 0, stream); });
          return;
        }
        CHECK_FAILS(config_error, each.second, send_three(comm, each.first, stream));
      });
    }
  }
}

TEST_CASE("a receive that meets an empty send is an error, and does not wait") {
  std::latch failed{1};
  on_hosts("aa", [&](stint::host& comm) {
    stint::cpu::stream stream;
    std::vector<float> data(2);
    if (comm.rank() == 0) {
      comm.send_receive(std::array<stint::outgoing, 2>{{{data, 1}, {{}, 1}}}, {}, stream);
      return failed.wait();
    }
    comm.receive(data, 0, stream);
    comm.receive(data, 0, stream);
    CHECK_FAILS(config_error, "rank 0 sent nothing where this rank expected 2 F32", comm.wait());
    failed.count_down();
  });
}

TEST_CASE("the host backend finds counts that differ, though they have one sum") {
  for (const bool gathers : {true, false}) {
    std::atomic<int> errors = 0;
    on_hosts("aab", [&](stint::host& comm) {
      const auto slices = comm.rank() == 1 ? counts{0, 2, 4} : counts{4, 2, 0};
      std::vector<float> whole(6);
      std::vector<float> own(slices[static_cast<std::size_t>(comm.rank())]);
      stint::cpu::stream stream;
      gathers ? comm.all_gather(own, whole, slices, stream)
              : comm.reduce_scatter(whole, own, slices, stream);
      try {
        comm.wait();
      } catch (const config_error& problem) {
        errors +=
            std::string{problem.what()}.find("6 F32 in all, counts with") != std::string::npos;
      } catch (const stint::regroup& problem) {
        CHECK(std::string{problem.what()}.starts_with("lost rank"));
      }
    });
    CHECK(errors > 0);
  }
}

TEST_CASE("a step's checksum passes counts that differ rightly") {
  CHECK_NOTHROW(for_three_steps([](test::mailbox& comm, stint::cpu::stream& stream) {
    send_three(comm, 3, stream);
    std::vector<float> all(3);
    const auto mine = static_cast<std::size_t>(comm.rank());
    comm.all_gather(stint::view{all}.slice(mine, mine + 1), all, counts{1, 2}, stream);
    if (mine == 0) comm.send_receive(std::array{stint::outgoing{all, 1}}, {}, stream);
    if (mine == 1) comm.receive(all, 0, stream);
    comm.wait();
  }));
}

TEST_CASE("a step's checksum finds transfers whose ends disagree, on any backend") {
  const auto expects_more = [](auto& comm, auto& stream) { send_three(comm, 5, stream); };
  CHECK_FAILS(config_error,
              "on the world, from its rank 0 to its rank 1, the step sent 12 bytes in 1 transfers",
              for_three_steps(expects_more));
  const auto never_receives = [](auto& comm, auto& stream) {
    static const std::array lost{1};
    if (comm.rank() == 1) comm.send(lost, 0, stream);
  };
  CHECK_FAILS(config_error, "but received nothing", for_three_steps(never_receives));
}

TEST_CASE("a backend with only the basic calls refuses by name what cannot be made of them") {
  static_assert(stint::host::has_all_calls() && !test::mailbox::has_all_calls());
  const test::scratch_dir dir;
  test::on_ranks(2, [&](int rank) {
    test::mailbox comm{stint::bootstrap_through(dir.store(), rank, 2), {}};
    stint::cpu::stream stream;
    std::vector<float> data(3);
    std::vector<float> own(rank == 0 ? 1 : 2);
    const std::vector<stint::outgoing> two(2, {data, 1 - rank});
    CHECK_FAILS(config_error, "does not have reduce:", comm.reduce(data, 0, stream));
    CHECK_FAILS(config_error, "does not have reduction::average",
                comm.all_reduce(data, stream, stint::reduction::average));
    CHECK_FAILS(config_error, "does not have reduce_scatter with unequal counts",
                comm.reduce_scatter(data, own, counts{1, 2}, stream));
    CHECK_FAILS(config_error, "does not have batches", comm.send_receive(two, {}, stream));
    CHECK_FALSE(comm.is_busy());
  });
}

TEST_SUITE_END();
