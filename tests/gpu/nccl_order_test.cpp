// Calls on several communicators, streams and threads, which must not wait for each other.
#include <thread>

#include <stint/testing/communicator_checks.hpp>
#include "processes.hpp"
#include "raw_nccl.hpp"

using stint::nccl;
using test::gpu_number;
using test::on_processes;
using test::rank_process;

namespace {

/// Each rank first sends on one communicator and then receives on the other, as pipeline stages do.
void swap_numbers(rank_process& self, nccl& forward, nccl& backward) {
  gpu_number mine{self.gpu(), self.rank() + 5};
  gpu_number theirs{self.gpu()};
  const int peer = 1 - self.rank();
  (peer == 1 ? forward : backward).send(mine.data.view(), peer, mine.stream);
  (peer == 1 ? backward : forward).receive(theirs.data.view(), peer, theirs.stream);
  forward.wait();
  backward.wait();
  CHECK(theirs.get() == peer + 5);
  self.meet();
}

}  // namespace

TEST_SUITE_BEGIN("nccl_order");

TEST_CASE("a stop request ends a receive that no peer answers") {
  on_processes(2, [](rank_process& self) {
    CHECK_NOTHROW(stint::testing::check_stop<nccl>(self.setup, self.gpu()));
  });
}

TEST_CASE("the first send to a neighbour in a split holds up only its stream") {
  on_processes(2, [](rank_process& self) {
    nccl world{self.setup, self.gpu()};
    auto forward = world.split(0, 0);
    auto backward = world.split(0, 0);
    swap_numbers(self, forward, backward);
  });
}

TEST_CASE("the first collective holds up only its stream") {
  on_processes(2, [](rank_process& self) {
    gpu_number number{self.gpu()};
    nccl world{self.setup, self.gpu()};
    if (self.rank() == 1) self.meet();
    number.start_sum(world);
    if (self.rank() == 0) self.meet();
    CHECK(number.get() == 2);
    self.meet();
  });
}

TEST_CASE("a thread that waits for a connection does not hold up another communicator") {
  on_processes(2, [](rank_process& self) {
    gpu_number message{self.gpu(), self.rank() + 5};
    gpu_number number{self.gpu()};
    nccl world{self.setup, self.gpu()};
    auto group = world.split(0, 0);
    if (self.rank() == 0) {
      const std::jthread sender{[&] { world.send(message.data.view(), 1, message.stream); }};
      while (!world.is_busy()) std::this_thread::yield();
      CHECK(number.sum(group) == 2);
    } else {
      CHECK(number.sum(group) == 2);
      world.receive(message.data.view(), 0, message.stream);
    }
    world.wait();
    CHECK(message.get() == 5);
    self.meet();
  });
}

TEST_CASE("a call inside the program's own NCCL group is refused") {
  on_processes(2, [](rank_process& self) {
    gpu_number number{self.gpu()};
    nccl world{self.setup, self.gpu()};
    ncclGroupStart();
    CHECK_FAILS(stint::config_error, "batch", number.start_sum(world));
    test::exit_process();
  });
}

TEST_CASE("planned splits are made with the world, and are connected too") {
  on_processes(2, [](rank_process& self) {
    const stint::position reversed{1 - self.rank(), 2};
    self.setup.splits = {{"forward", 7, {self.rank(), 2}},
                         {"alone", self.rank(), {0, 1}},
                         {"backward", 0, {self.rank(), 2}},
                         {"reversed", 0, reversed, /*sends=*/false}};
    nccl world{self.setup, self.gpu()};
    auto forward = world.split(7, self.rank());
    CHECK(world.split(self.rank(), 0).size() == 1);
    auto backward = world.split(0, self.rank());
    CHECK_FAILS(stint::config_error, "'reversed'", world.split(1, 0));
    CHECK(world.split(0, reversed.index).rank() == reversed.index);
    swap_numbers(self, forward, backward);
  });
}

TEST_CASE("a batch is launched as one, and is waited for") {
  on_processes(2, [](rank_process& self) {
    gpu_number mine{self.gpu(), self.rank() + 5};
    gpu_number theirs{self.gpu()};
    gpu_number total{self.gpu(), 2};
    nccl world{self.setup, self.gpu()};
    auto group = world.split(0, 0);
    const int peer = 1 - self.rank();
    // Outside a batch, two ranks that both send first would wait for each other.
    world.batch([&] {
      world.send(mine.data.view(), peer, mine.stream);
      group.batch([&] { group.all_reduce(total.data.view(), mine.stream); });
      world.call_native(mine.stream, [&](ncclComm_t raw) {
        return ncclRecv(theirs.data.data(), 1, ncclInt32, peer, raw, mine.stream.native_handle());
      });
    });
    world.wait();
    group.wait();
    CHECK(theirs.get() == peer + 5);
    CHECK(total.get() == 4);

    CHECK_FAILS(stint::config_error, "no rank 2", world.batch([&] {
      total.start_sum(group);
      world.send(mine.data.view(), 2, mine.stream);
    }));
    CHECK(total.get() == 4);
    self.meet();
  });
}

TEST_CASE("in a batch, both ranks may send twice before they receive") {
  on_processes(2, [](rank_process& self) {
    const stint::buffer<float> mine{self.gpu(), 1U << 22U};
    const stint::buffer<float> theirs{self.gpu(), 1U << 22U};
    stint::cuda::stream out{self.gpu()};
    stint::cuda::stream in{self.gpu()};
    nccl world{self.setup, self.gpu()};
    auto forward = world.split(0, 0);
    auto backward = world.split(0, 0);
    const int peer = 1 - self.rank();
    world.batch([&] {
      for (int i = 0; i < 2; ++i) (peer == 1 ? forward : backward).send(mine, peer, out);
      for (int i = 0; i < 2; ++i) (peer == 1 ? backward : forward).receive(theirs, peer, in);
    });
    CHECK_NOTHROW(forward.wait());
    CHECK_NOTHROW(backward.wait());
    self.meet();
  });
}

TEST_SUITE_END();
