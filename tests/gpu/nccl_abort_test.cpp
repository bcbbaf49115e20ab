// Aborts while a kernel hangs.
#include <future>
#include <thread>

#include "graph.hpp"
#include "processes.hpp"
#include "spin.hpp"

using stint::nccl;
using stint::regroup;
using test::gpu_number;
using test::on_processes;
using test::rank_process;

TEST_SUITE_BEGIN("nccl_abort");

TEST_CASE("an abort ends a collective that no peer answers, and the next communicator works") {
  on_processes(2, [](rank_process& self) {
    gpu_number number{self.gpu()};
    self.setup.generation = 1;
    nccl first{self.setup, self.gpu()};
    CHECK(number.sum(first) == 2);
    if (self.rank() == 0) number.start_sum(first);
    self.meet();
    first.abort();
    CHECK_FAILS(regroup, "aborted", first.wait());
    CHECK(cudaStreamQuery(number.stream.native_handle()) == cudaSuccess);
    self.setup.generation = 2;
    nccl second{self.setup, self.gpu(), std::move(first)};
    CHECK(number.sum(second) == 2);
    self.meet();
  });
}

TEST_CASE("a failure is thrown only when the collective behind a slow kernel has ended") {
  on_processes(2, [](rank_process& self) {
    gpu_number number{self.gpu()};
    nccl comm{self.setup, self.gpu()};
    CHECK(number.sum(comm) == 2);
    if (self.rank() == 0) {
      const test::spinning_kernel slow{self.gpu(), number.stream};
      number.start_sum(comm);
      comm.abort();
      auto waiting = std::async(std::launch::async, [&] { comm.wait(); });
      CHECK(waiting.wait_for(stint::seconds{0.2}) == std::future_status::timeout);
      slow.release();
      CHECK_FAILS(regroup, "aborted", waiting.get());
      CHECK(cudaStreamQuery(number.stream.native_handle()) == cudaSuccess);
    }
    self.meet();
  });
}

TEST_CASE("a kernel that never ends costs the process, at the abort timeout") {
  on_processes(2, [](rank_process& self) {
    std::promise<std::string> told;
    if (self.rank() == 0) self.setup.abort_timeout = stint::seconds{1};
    self.setup.on_fatal = [&](const std::string& cause) { told.set_value(cause); };
    gpu_number number{self.gpu()};
    nccl comm{self.setup, self.gpu()};
    CHECK(number.sum(comm) == 2);
    if (self.rank() == 1) return self.meet();
    const test::spinning_kernel hung{self.gpu(), number.stream};
    number.start_sum(comm);
    comm.abort();
    CHECK(told.get_future().get() == "an NCCL abort did not return");
    CHECK_FAILS(stint::fatal_error, "did not return", comm.wait());
    self.meet();
    test::exit_process();  // Freeing memory would wait for the kernel.
  });
}

TEST_CASE("a graph is not launched after a failure, where it would overrun NCCL's proxy") {
  on_processes(2, [](rank_process& self) {
    gpu_number number{self.gpu(), 0};
    nccl comm{self.setup, self.gpu()};
    std::optional<test::graph> sums;
    const auto hook = comm.on_release([&] { sums.reset(); });
    sums.emplace(number.stream, [&] {
      for (int i = 0; i < 8; ++i) number.start_sum(comm);
    });
    int launches = 0;
    const auto replay = [&] { comm.replay(number.stream, [&] { ++launches, sums->replay(); }); };
    replay();
    comm.wait();
    CHECK(cudaStreamQuery(number.stream.native_handle()) == cudaSuccess);
    self.meet();
    comm.abort();
    for (int i = 0; i < 100; ++i) replay();
    CHECK_FAILS(regroup, "aborted", comm.wait());
    CHECK(launches == 1);
  });
}

TEST_CASE("a large all-gather into a window can be aborted") {
  on_processes(2, [](rank_process& self) {
    constexpr std::size_t slice = std::size_t{10} << 20U;
    stint::cuda::stream stream{self.gpu()};
    nccl comm{self.setup, self.gpu()};
    const auto whole = nccl::allocate<std::uint8_t>(self.gpu(), 2 * slice);
    const auto window = comm.register_window(whole);
    if (self.rank() == 0) {
      comm.all_gather(stint::view{whole}.slice(0, slice), whole, stream);
      comm.abort();
      CHECK_FAILS(regroup, "aborted", comm.wait());
    }
    self.meet();
  });
}

TEST_SUITE_END();
