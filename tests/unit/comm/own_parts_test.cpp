// What a user writes: a communicator and a store, and the checks that find their mistakes.
#include <stint/testing/communicator_checks.hpp>
#include <stint/testing/store_checks.hpp>

#include "mailbox.hpp"
#include "support.hpp"

namespace {

struct forgets_the_operation : test::mailbox {
  using mailbox::mailbox;
  explicit forgets_the_operation(mailbox sound) : mailbox{std::move(sound)} {}

  void all_reduce(stint::view data, stint::cpu::stream& stream, stint::reduction /*op*/) {
    mailbox::all_reduce(data, stream);
  }

  forgets_the_operation split(int color, int key) {
    return forgets_the_operation{mailbox::split(color, key)};
  }
};

template <class Communicator>
void on_three_ranks(const std::function<void(Communicator&)>& body) {
  const test::scratch_dir dir;
  test::on_ranks(3, [&](int rank) {
    Communicator comm{stint::bootstrap_through(dir.store(), rank, 3), {}};
    body(comm);
  });
}

struct overwrites : stint::directory_store {
  bool create(const std::string& key, std::span<const std::byte> bytes,
              stint::readers /*who*/) const {
    replace(key, bytes);
    return true;
  }
};

struct lists_backwards : stint::directory_store {
  std::vector<std::string> list(const std::string& key) const {
    const auto names = directory_store::list(key);
    return {names.rbegin(), names.rend()};
  }
};

template <class Store>
void run_checks() {
  for (const auto& each : stint::testing::store_checks()) {
    const test::scratch_dir dir;
    each.run(Store{dir.store()});
  }
}

}  // namespace

TEST_SUITE_BEGIN("own_parts");

TEST_CASE("a communicator of one's own passes the checks") {
  CHECK_NOTHROW(on_three_ranks<test::mailbox>(stint::testing::check_collectives<test::mailbox>));
  CHECK_NOTHROW(on_three_ranks<test::mailbox>(stint::testing::check_abort<test::mailbox>));
}

TEST_CASE_TEMPLATE("a stop request ends its calls", Communicator, test::mailbox, stint::host) {
  const test::scratch_dir dir;
  CHECK_NOTHROW(test::on_ranks(2, [&](int rank) {
    stint::testing::check_stop<Communicator>(stint::bootstrap_through(dir.store(), rank, 2), {});
  }));
}

TEST_CASE("and carries a job through a fault") {
  const test::scratch_dir dir;
  test::on_ranks(2, [&](int thread) {
    stint::options setup;
    setup.run_dir = dir.path();
    setup.ranks = setup.min_ranks = 2;
    setup.bind = setup.tune_nccl = false;
    std::array total{0};
    std::array gain{0};
    stint::state state;
    state.add("total", total);
    stint::cpu::stream stream;
    stint::job<test::mailbox>{setup}.run([&](auto& gen) {
      gen.restore(state);
      while (gen.steps_remain(10)) {
        if (thread == 1 && gen.number() == 1 && gen.step() == 5) throw stint::regroup{"planted"};
        gain = {1};
        gen.world().all_reduce(gain, stream);
        gen.commit(stream, [&] { total[0] += gain[0]; });
      }
      CHECK(gen.number() > 1);
    });
    CHECK(total[0] == 20);
  });
}

TEST_CASE("the checks name a broken promise") {
  CHECK_FAILS(stint::error, "all_reduce by min gives rank 0 the right 1 F32",
              on_three_ranks<forgets_the_operation>(
                  stint::testing::check_collectives<forgets_the_operation>));
  CHECK_FAILS(stint::error, "one create wins a race, not 6", run_checks<overwrites>());
  CHECK_FAILS(stint::error, "directly below, sorted", run_checks<lists_backwards>());
}

TEST_SUITE_END();
