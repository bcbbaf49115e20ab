#include <thread>

#include <stint/testing/communicator_checks.hpp>
#include "resizing.hpp"
#include "unit/support.hpp"

template class stint::job<stint::nccl>;
template class stint::generation<stint::nccl>;
template class stint::checkpointer<stint::cuda>;

using stint::nccl;
using stint::regroup;
using test::gpu_number;
using test::on_processes;
using test::rank_process;

TEST_SUITE_BEGIN("nccl");

TEST_CASE("the NCCL backend conforms") {
  for (const int size : {1, 2, 3}) {
    on_processes(size, [](rank_process& self) {
      nccl comm{self.setup, self.gpu()};
      CHECK_NOTHROW(stint::testing::check_collectives(comm));
      comm.close();
      self.meet();
    });
  }
}

TEST_CASE("the NCCL backend can be aborted") {
  on_processes(2, [](rank_process& self) {
    nccl comm{self.setup, self.gpu()};
    self.meet();
    CHECK_NOTHROW(stint::testing::check_abort(comm));
  });
}

TEST_CASE("a world starts from several roots") {
  on_processes(5, [](rank_process& self) {
    int ids = 0;
    auto setup = self.setup;
    setup.ranks_per_root = 2;
    setup.exchange = [&](const std::string& mine) {
      CHECK(mine.empty() == (self.rank() % 2 == 1));
      const auto all = self.setup.exchange(mine);
      ids = 5 - static_cast<int>(std::ranges::count(all, ""));
      return all;
    };
    nccl comm{setup, self.gpu()};
    CHECK(ids == 3);
    CHECK(gpu_number{self.gpu()}.sum(comm, self.rank()) == 10);
    self.meet();
  });
}

TEST_CASE("creation gives up at the deadline if a rank never calls") {
  on_processes(2, [](rank_process& self) {
    self.setup.timeout = stint::seconds{1};
    if (self.rank() == 1) self.meet();
    if (self.rank() == 0) {
      CHECK_FAILS(regroup, "creating a communicator timed out", nccl(self.setup, self.gpu()));
    }
  });
}

TEST_CASE("one abort, from any thread, ends the blocked calls of all related communicators") {
  on_processes(2, [](rank_process& self) {
    gpu_number first{self.gpu()};
    gpu_number second{self.gpu()};
    nccl world{self.setup, self.gpu()};
    auto group = world.split(0, 0);
    CHECK(first.sum(world) + second.sum(group) == 4);
    self.meet();
    if (self.rank() == 0) {
      first.start_sum(world);
      second.start_sum(group);
      const std::jthread other{[&] { world.abort(); }};
      second.stream.synchronize();
      CHECK_FAILS(regroup, "aborted", group.wait());
      second.set(7);
      second.start_sum(world);
      CHECK(second.get() == 7);
      CHECK_FAILS(regroup, "aborted", world.wait());
      CHECK_FAILS(regroup, "aborted", world.split(0, 0));
    }
    self.meet();
  });
}

TEST_CASE("a collective times out even while its caller is blocked on the stream") {
  on_processes(2, [](rank_process& self) {
    gpu_number number{self.gpu()};
    nccl warm_up{self.setup, self.gpu()};  // NCCL's first start is slow.
    CHECK(number.sum(warm_up) == 2);
    warm_up.close();
    self.setup.timeout = stint::seconds{5};
    std::promise<std::string> told;
    self.setup.on_failure = [&](const std::string& cause) { told.set_value(cause); };
    nccl comm{self.setup, self.gpu()};
    CHECK(number.sum(comm) == 2);
    if (self.rank() == 0) {
      number.start_sum(comm);
      number.stream.synchronize();
      CHECK(told.get_future().get() == "all_reduce timed out");
      CHECK_FAILS(regroup, "all_reduce timed out", comm.wait());
    }
    self.meet();
  });
}

TEST_CASE("a successor is shrunk or grown only if that gives everybody the right rank") {
  on_processes(4, [](rank_process& self) {
    const auto* grown = test::nccl_is_at_least(NCCL_VERSION(2, 29, 2)) ? "grown" : "created";
    test::check_resizes(self, {{0, 1, 2, 3}, {0, 2, 3}, {0, 2, 3, 1}, {0, 1, 3}, {0, 2, 3}, {0, 3}},
                        {"created", "shrunk", grown, "created", "created", "shrunk"});
  });
}

TEST_CASE("a communicator that was stopped in a collective is not shrunk") {
  on_processes(3, [](rank_process& self) {
    test::check_resizes(self, {{0, 1, 2}, {0, 1}}, {"created", "created"}, test::leave_one_waiting);
  });
}

TEST_CASE("a successor keeps a group unless a rank of it has a call that the other lacks") {
  on_processes(2, [](rank_process& self) {
    test::gpu_number number{self.gpu()};
    std::optional<stint::nccl> previous;
    const std::vector<std::string> origins{"created", "kept", "kept", "created", "kept"};
    for (std::size_t i = 0; i < origins.size(); ++i) {
      auto setup = self.regrouped(std::to_string(i), self.rank(), 2);
      setup.keeps_groups = true;
      setup.splits = {{"pair", 0, {self.rank(), 2}}};
      stint::nccl world{setup, self.gpu(), std::exchange(previous, std::nullopt)};
      auto pair = world.split(0, self.rank());
      CHECK(pair.origin() == origins[i]);
      CHECK(number.sum(pair, int(i)) == 2 * int(i));
      self.meet();
      if (i == 2) test::leave_one_waiting(pair, number);
      world.abort();
      CHECK_FAILS(stint::regroup, "aborted", world.wait());
      previous = std::move(world);
      self.meet();
    }
  });
}

TEST_CASE("a process can warm NCCL up alone") {
  on_processes(2, [](rank_process& self) {
    stint::nccl::warm_up(self.gpu());
    stint::nccl world{self.setup, self.gpu()};
    CHECK(test::gpu_number{self.gpu()}.sum(world) == 2);
    self.meet();
  });
}

TEST_SUITE_END();
