// Faults that only the doubles can be told to have.
#include <future>
#include <thread>

#include "graph.hpp"
#include "raw_nccl.hpp"
#include "resizing.hpp"
#include "spin.hpp"

using stint::fatal_error;
using stint::nccl;
using stint::regroup;
using test::gpu_number;
using test::on_processes;
using test::rank_process;
using test::set_variable;

namespace {

/// The first rank suffers `fault` in its second collective. `check` gets its blocked communicator.
void with_fault(const std::string& fault,
                const std::function<void(nccl&, std::future<std::string>& fatal)>& check) {
  on_processes(2, [&](rank_process& self) {
    if (self.rank() == 0) set_variable("DOUBLES_FAULT", fault + "@2");
    std::promise<std::string> told;
    auto fatal = told.get_future();
    self.setup.abort_timeout = stint::seconds{1};
    self.setup.on_fatal = [&](const std::string& cause) { told.set_value(cause); };
    gpu_number number{self.gpu()};
    nccl comm{self.setup, self.gpu()};
    CHECK(number.sum(comm) == 2);
    if (self.rank() == 1) return self.meet();
    number.start_sum(comm);
    check(comm, fatal);
    self.meet();
    {
      const auto ended = std::move(comm);
    }
    // Freeing memory would wait for a kernel that never ends.
    if (fault == "hung_abort") test::exit_process();
  });
}

}  // namespace

TEST_SUITE_BEGIN("nccl_faults");

TEST_CASE("a remote error is found by polling, and cured by an abort") {
  with_fault("remote_error", [](nccl& comm, auto& fatal) {
    CHECK(cudaDeviceSynchronize() == cudaSuccess);
    CHECK_FAILS(regroup, "remote error", comm.wait());
    CHECK(fatal.wait_for(stint::seconds{0}) == std::future_status::timeout);
  });
}

TEST_CASE("a stream is the caller's again when a failure has cut a launch short") {
  for (const auto* polls : {"5", "1000000000"}) {
    on_processes(1, [&](rank_process& self) {
      set_variable("DOUBLES_LAUNCH_POLLS", polls);
      gpu_number number{self.gpu()};
      nccl comm{self.setup, self.gpu()};
      comm.call_native(number.stream, [&](ncclComm_t raw) {
        comm.abort();
        auto* data = number.data.view().data();
        return ncclAllReduce(data, data, 1, ncclInt32, ncclSum, raw, number.stream.native_handle());
      });
      number.set(7);
      CHECK_FAILS(regroup, "aborted", comm.wait());
      CHECK(number.get() == 7);
    });
  }
}

TEST_CASE("an abort that hangs goes to the handler, although nobody waits") {
  with_fault("hung_abort", [](nccl& comm, auto& fatal) {
    CHECK(fatal.get() == "an NCCL abort did not return");
    CHECK_FAILS(fatal_error, "abort did not return", comm.wait());
  });
}

TEST_CASE("a sticky error goes to the handler") {
  with_fault("sticky", [](nccl& comm, auto& fatal) {
    CHECK(fatal.get().c_str() == doctest::Contains{"illegal memory access"});
    CHECK_FAILS(fatal_error, "GPU is lost", comm.wait());
    CHECK_FAILS(fatal_error, "GPU is lost", comm.device().allocate(1));
  });
}

TEST_CASE("running out of memory is an ordinary error") {
  on_processes(1, [](rank_process& self) {
    CHECK(test::message_of<stint::error>([&] { self.gpu().allocate(std::size_t{1} << 50U); }) ==
          "cudaMalloc: out of memory");
  });
}

TEST_CASE("a graph that the hook leaves alive is named as the likely cause") {
  on_processes(1, [](rank_process& self) {
    self.setup.abort_timeout = stint::seconds{0.5};
    gpu_number number{self.gpu()};
    nccl comm{self.setup, self.gpu()};
    const auto hook = comm.on_release([] {});
    const test::graph forgotten{number.stream, [&] { number.start_sum(comm); }};
    comm.abort();
    CHECK_FAILS(fatal_error, "graph", comm.wait());
  });
}

TEST_CASE("each version is asked only for what it has") {
  for (const auto& each :
       {std::pair{"22707", "created"}, {"22809", "created"}, {"22902", "grown"}}) {
    CAPTURE(each.first);
    on_processes(3, [&](rank_process& self) {
      set_variable("DOUBLES_NCCL_VERSION", each.first);
      test::check_resizes(self, {{0, 1, 2}, {0, 1}, {0, 1, 2}}, {"created", "shrunk", each.second});
    });
  }
}

TEST_CASE("the next communicator is made while the last is freed, but launches only afterwards") {
  on_processes(2, [](rank_process& self) {
    gpu_number number{self.gpu()};
    self.setup.generation = 1;
    nccl first{self.setup, self.gpu()};
    auto group = first.split(0, 0);
    // NCCL frees a communicator only when the whole GPU is idle.
    stint::cuda::stream unrelated{self.gpu()};
    const test::spinning_kernel holds_up_frees{self.gpu(), unrelated};
    if (self.rank() == 0) number.start_sum(group);
    first.abort();
    CHECK_FAILS(regroup, "aborted", group.wait());

    self.setup.generation = 2;
    nccl second{self.setup, self.gpu(), std::move(first)};
    auto sum = std::async(std::launch::async, [&] { return number.sum(second); });
    CHECK(sum.wait_for(stint::seconds{0.1}) == std::future_status::timeout);
    holds_up_frees.release();
    CHECK(sum.get() == 2);
    self.meet();
  });
}

TEST_CASE("a predecessor that is never freed costs the process") {
  on_processes(1, [](rank_process& self) {
    self.setup.abort_timeout = stint::seconds{0.5};
    gpu_number number{self.gpu()};
    nccl first{self.setup, self.gpu()};
    stint::cuda::stream unrelated{self.gpu()};
    const test::spinning_kernel holds_up_frees{self.gpu(), unrelated};
    first.abort();
    const auto go_on = [&] {
      nccl second{self.setup, self.gpu(), std::move(first)};
      number.sum(second);
    };
    CHECK_FAILS(fatal_error, "did not return", go_on());
    holds_up_frees.release();
  });
}

TEST_CASE("no thread makes a context on another GPU") {
  on_processes(1, [](rank_process& self) {
    const stint::cuda gpu{1};
    const auto on_a_new_thread = [](auto owner) {
      std::thread{[&] { const auto destroyed_here = std::move(owner); }}.join();
    };
    on_a_new_thread(gpu.allocate(1));
    on_a_new_thread(gpu.allocate_host(1));
    on_a_new_thread(nccl::allocate<int>(gpu, 1));
    on_a_new_thread(stint::cuda::stream{gpu});
    on_a_new_thread(nccl{self.setup, gpu});
    const stint::cuda::event point{gpu};
    CHECK(std::async(std::launch::async, [&] { return point.passed(); }).get());
  });
}

TEST_CASE("a newcomer with an older NCCL prevents a grow") {
  on_processes(3, [](rank_process& self) {
    if (self.rank() == 2) set_variable("DOUBLES_NCCL_VERSION", "22809");
    test::check_resizes(self, {{0, 1}, {0, 1, 2}}, {"created", "created"});
  });
}

TEST_CASE("a world that shares its abort flag with its splits is never reused") {
  on_processes(3, [](rank_process& self) {
    set_variable("NCCL_COMM_SPLIT_SHARE_RESOURCES", "1");
    test::check_resizes(self, {{0, 1, 2}, {0, 1}}, {"created", "created"});
  });
}

TEST_CASE("an abort gets through although every CUDA call is stuck behind the hung kernel") {
  on_processes(2, [](rank_process& self) {
    set_variable("DOUBLES_DRIVER_LOCK", "1");
    std::stop_source fault;
    self.setup.stop = fault.get_token();
    gpu_number number{self.gpu()};
    auto doomed = self.gpu().allocate(1);
    nccl comm{self.setup, self.gpu()};
    if (self.rank() == 0) {
      number.start_sum(comm);
      const std::jthread other{[&] {
        std::this_thread::sleep_for(stint::seconds{0.1});  // By then the family is asking the GPU.
        fault.request_stop();
      }};
      doomed.reset();
      CHECK_FAILS(regroup, "aborted", comm.wait());
    }
    self.meet();
  });
}

TEST_CASE("what cannot work is refused with the reason") {
  on_processes(1, [](rank_process& self) {
    set_variable("DOUBLES_NCCL_VERSION", "22605");
    CHECK_FAILS(stint::config_error, "has loaded 2.26", nccl(self.setup, self.gpu()));
  });
  on_processes(1, [](rank_process& self) {
    CHECK_FAILS(stint::config_error, "no GPU for local rank 2", stint::cuda::for_local_rank(2));
    CHECK_FAILS(stint::config_error, "no GPU for local rank -1", stint::cuda::for_local_rank(-1));
    nccl world{self.setup, self.gpu()};
    auto* own = test::begin_own_communicator(world);
    CHECK_FAILS(stint::config_error, "on GPU 0, not on GPU 1", nccl(own, stint::cuda{1}));
    CHECK(nccl(own, self.gpu()).size() == 1);
  });
  on_processes(1, [](rank_process& self) {
    set_variable("DOUBLES_GPUS", "0");
    CHECK_FAILS(stint::config_error, "none is visible", self.gpu());
  });
  on_processes(2, [](rank_process& self) {
    CHECK_FAILS(stint::config_error, "GPU of its own", nccl(self.setup, stint::cuda{0}));
  });
}

TEST_CASE("no communicator of a batch is freed while NCCL's thread still connects it") {
  on_processes(2, [](rank_process& self) {
    set_variable("DOUBLES_GROUP_EXIT_MS", "200");
    gpu_number message{self.gpu()};
    gpu_number number{self.gpu()};
    nccl world{self.setup, self.gpu()};
    auto group = world.split(0, 0);
    if (self.rank() == 0) {
      const std::jthread aborter{[&] {
        while (!world.is_busy()) std::this_thread::yield();
        world.abort();
      }};
      world.batch([&] {
        number.start_sum(group);
        world.send(message.data.view(), 1, message.stream);
      });
      CHECK_FAILS(regroup, "aborted", world.wait());
    }
    self.meet();
  });
}

TEST_SUITE_END();
