// Which thread runs a CPU stream's tasks, and what its events keep.
#include <future>
#include <latch>
#include <thread>

#include "on_hosts.hpp"
#include "support.hpp"

using stint::cpu;

TEST_SUITE_BEGIN("streams");

TEST_CASE("a caller that waits never runs the user's tasks, and keeps the stream's order") {
  test::on_hosts("aa", [](stint::host& comm) {
    cpu::stream stream;
    const auto caller = std::this_thread::get_id();
    std::array value{0};
    int on_caller = 0;
    for (int round = 0; round < 200; ++round) {
      stream.enqueue([&, round] {
        value = {round};
        on_caller += std::this_thread::get_id() == caller ? 1 : 0;
      });
      comm.all_reduce(value, stream);
      comm.all_reduce(value, stream);
      round % 2 == 0 ? comm.wait() : stream.synchronize();
      REQUIRE(value[0] == 4 * round);
    }
    CHECK(on_caller == 0);
  });
}

TEST_CASE("a call runs although its caller, which waited for the last ones, does not wait") {
  std::latch has_sum{1};
  test::on_hosts("aa", [&](stint::host& comm) {
    cpu::stream stream;
    for (int round = 0; round < 200; ++round) {
      comm.barrier(stream);
      comm.wait();
    }
    std::array value{1};
    comm.all_reduce(value, stream);
    if (comm.rank() == 0) has_sum.wait();
    comm.wait();
    if (comm.rank() == 1) has_sum.count_down();
    CHECK(value[0] == 2);
  });
}

TEST_CASE("an abort frees a waiter whose call is behind another communicator's") {
  std::latch freed{1};
  test::on_hosts("aa", [&](stint::host& world) {
    auto other = world.split(0, 0);
    if (world.rank() == 1) return freed.wait();
    cpu::stream stream;
    other.barrier(stream);
    world.barrier(stream);
    const std::jthread aborter{[&] { world.abort(); }};
    CHECK_FAILS(stint::regroup, "aborted", world.wait());
    freed.count_down();
  });
}

TEST_CASE("a wait for an event that has passed queues nothing, unless a task had failed") {
  cpu::stream first;
  cpu::stream second;
  cpu::event point;
  std::promise<void> gate;
  first.enqueue([&] { gate.get_future().wait(); });
  point.record(first);
  first.enqueue([] { throw stint::error{"a kernel failed"}; });
  CHECK_FALSE(point.passed());
  gate.set_value();
  CHECK_FAILS(stint::error, "a kernel failed", first.synchronize());

  second.wait(point);
  cpu::event end;
  end.record(second);
  CHECK(end.passed());
  CHECK_NOTHROW(second.synchronize());
  point.record(first);
  second.wait(point);
  CHECK_FAILS(stint::error, "a kernel failed", second.synchronize());
}

TEST_CASE("an event outlives its stream") {
  cpu::event point;
  {
    cpu::stream stream;
    stream.enqueue([] { throw stint::error{"a kernel failed"}; });
    point.record(stream);
  }
  CHECK(point.passed());
  CHECK_FAILS(stint::error, "a kernel failed", point.synchronize());
}

TEST_SUITE_END();
