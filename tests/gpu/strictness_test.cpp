// The doubles prove nothing unless they catch mistakes, so each rule is broken here on purpose.
#include <iostream>
#include <latch>
#include <thread>

#include "doubles/script.hpp"
#include "graph.hpp"
#include "processes.hpp"
#include "raw_nccl.hpp"

namespace {

struct bench {
  bench() {
    ncclUniqueId id{};
    ncclGetUniqueId(&id);
    auto config = stint::detail::nccl_config_for({});
    ncclCommInitRankConfig(&comm, 1, id, 0, &config);
    test::await_ready(comm);
  }

  ncclResult_t sum(void* in) const {
    return ncclAllReduce(in, data.data(), 2, ncclInt32, ncclSum, comm, stream.native_handle());
  }

  stint::cuda gpu = stint::cuda::for_local_rank(1);
  stint::cuda::stream stream{gpu};
  stint::cuda::stream other{gpu};
  stint::cuda::event point{gpu};
  stint::buffer<int> data{gpu, 4};
  std::array<int, 8> on_host{};
  ncclComm_t comm = nullptr;
};

void check_forbidden(const char* words, const std::function<void(bench&)>& mistake) {
  const auto end = test::in_a_process([&] {
    bench fresh;
    mistake(fresh);
  });
  CHECK(end.status == doubles::violation_status);
  CHECK(end.errors.c_str() == doctest::Contains{words});
}

}  // namespace

TEST_SUITE_BEGIN("strictness");

TEST_CASE("a failed assertion in a child process fails the test") {
  const auto end = test::in_a_process([] {
    std::cout.setstate(std::ios::failbit);
    CHECK(::getpid() == 0);
  });
  CHECK(end.status == 1);
}

TEST_CASE("a stream runs its work later, on another thread") {
  test::on_processes(1, [](test::rank_process& self) {
    test::gpu_number number{self.gpu()};
    std::latch gate{1};
    const auto hold = [](void* latch) { static_cast<std::latch*>(latch)->wait(); };
    cudaLaunchHostFunc(number.stream.native_handle(), hold, &gate);
    CHECK(cudaStreamQuery(number.stream.native_handle()) == cudaErrorNotReady);
    gate.count_down();
    CHECK(number.get() == 1);
  });
}

TEST_CASE("mistakes with memory are caught") {
  check_forbidden("host touched device memory",
                  [](bench& b) { *static_cast<volatile int*>(b.data.data()) = 1; });
  check_forbidden("not within live device memory", [](bench& b) {
    b.gpu.copy(b.data.data(), b.on_host.data(), sizeof b.on_host, b.stream);
  });
  check_forbidden("not within live device memory", [](bench& b) { b.sum(b.on_host.data()); });
  check_forbidden("buffers overlap", [](bench& b) { b.sum(b.data.data() + 1); });
}

TEST_CASE("mistakes with a communicator are caught") {
  check_forbidden("last call is still in progress", [](bench& b) {
    if (b.sum(b.data.data()) == ncclInProgress) b.sum(b.data.data());
  });
  check_forbidden("NCCL call on this stream is still in progress", [](bench& b) {
    b.sum(b.data.data());
    b.point.record(b.stream);
  });
  check_forbidden("has been freed", [](bench& b) {
    ncclCommAbort(b.comm);
    b.sum(b.data.data());
  });
  check_forbidden("of another GPU", [](bench& b) {
    b.stream = stint::cuda::stream{stint::cuda{0}};
    b.sum(b.data.data());
  });
}

TEST_CASE("a thread that forgets to choose its GPU is caught") {
  check_forbidden("makes a context on GPU 0", [](bench& b) {
    std::thread{[&] { cudaEventQuery(b.point.native_handle()); }}.join();
  });
}

TEST_CASE("mistakes in a capture are caught") {
  check_forbidden("unsafe while a graph", [](bench& b) {
    const auto query = [&] { b.gpu.make_current(), cudaEventQuery(b.point.native_handle()); };
    const test::graph captured(b.stream, [&] { std::thread{query}.join(); });
  });
  check_forbidden("last recorded in a capture", [](bench& b) {
    const test::graph captured(b.stream, [&] { b.point.record(b.stream); });
    b.point.passed();
  });
  check_forbidden("was not joined", [](bench& b) {
    const test::graph captured(b.stream, [&] {
      b.point.record(b.stream);
      b.other.wait(b.point);
      b.gpu.copy(b.data.data(), b.data.data() + 1, sizeof(int), b.other);
    });
  });
}

TEST_CASE("replays after an abort overrun the proxy, and never end") {
  test::on_processes(1, [](test::rank_process& self) {
    self.setup.abort_timeout = stint::seconds{0.5};
    test::gpu_number number{self.gpu()};
    stint::nccl comm{self.setup, self.gpu()};
    std::optional<test::graph> sum;
    const auto hook = comm.on_release([&] { sum.reset(); });
    sum.emplace(number.stream, [&] { number.start_sum(comm); });
    comm.abort();
    const auto replay = [&] {
      sum->replay();
      const auto end = stint::detail::deadline_after(stint::seconds{0.5});
      while (stint::detail::clock::now() < end) {
        if (cudaStreamQuery(number.stream.native_handle()) == cudaSuccess) return true;
      }
      return false;
    };
    while (replay()) {
    }
    CHECK_FAILS(stint::fatal_error, "did not return", comm.wait());
    test::exit_process();
  });
}

TEST_CASE("an aborted collective leaves garbage, even on a peer where it seems to succeed") {
  test::on_processes(2, [](test::rank_process& self) {
    test::set_variable("DOUBLES_PEER_LOSS", "garbage");
    test::gpu_number number{self.gpu()};
    stint::nccl comm{self.setup, self.gpu()};
    self.meet();
    if (self.rank() == 0) CHECK(number.sum(comm) > 1000);
  });
}

TEST_SUITE_END();
