// What a framework with its own communicators, streams and graphs does.
#include "graph.hpp"
#include "processes.hpp"
#include "raw_nccl.hpp"

using stint::nccl;
using stint::regroup;
using test::gpu_number;
using test::on_processes;
using test::rank_process;

TEST_SUITE_BEGIN("nccl_native");

TEST_CASE("a framework's communicator and stream are used, and handed back") {
  on_processes(2, [](rank_process& self) {
    gpu_number number{self.gpu(), 3};
    nccl world{self.setup, self.gpu()};
    auto* own = test::begin_own_communicator(world);
    nccl wrapped{own, self.gpu()};
    CHECK(wrapped.rank() == self.rank());
    CHECK(wrapped.size() == 2);
    CHECK(wrapped.native_handle() == own);

    stint::cuda::stream borrowed{self.gpu(), number.stream.native_handle()};
    wrapped.all_reduce(number.data.view(), borrowed);
    CHECK(wrapped.release() == own);
    wrapped = world.split(0, 0);
    auto* sum = number.data.data();
    ncclAllReduce(sum, sum, 1, ncclInt32, ncclSum, own, borrowed.native_handle());
    CHECK(test::await_ready(own) == ncclSuccess);
    CHECK(number.get() == 12);
    self.meet();
    ncclCommAbort(own);
    stint::cuda::stream per_thread{self.gpu(), cudaStreamPerThread};
    CHECK_FAILS(stint::config_error, "cudaStreamPerThread", world.barrier(per_thread));
    CHECK_FAILS(stint::config_error, "null", world.adopt(nullptr));
  });
}

TEST_CASE("an adopted communicator is aborted with its family, even in a native call") {
  on_processes(2, [](rank_process& self) {
    gpu_number number{self.gpu(), self.rank() + 4};
    nccl world{self.setup, self.gpu()};
    auto adopted = world.adopt(test::begin_own_communicator(world));
    const auto find_least = [&](ncclComm_t comm) {
      auto* data = number.data.data();
      return ncclAllReduce(data, data, 1, ncclInt32, ncclMin, comm, number.stream.native_handle());
    };
    adopted.call_native(number.stream, [&](auto) { return find_least(adopted.native_handle()); });
    adopted.wait();
    CHECK(number.get() == 4);
    self.meet();
    if (self.rank() == 0) {
      adopted.call_native(number.stream, find_least);
      world.abort();
      number.stream.synchronize();
      CHECK_FAILS(regroup, "aborted", adopted.wait());
      CHECK(adopted.native_handle() == nullptr);
    }
    self.meet();
  });
}

TEST_CASE("registered memory and windows are reduced in place, also with settings") {
  on_processes(2, [](rank_process& self) {
    self.setup.settings = {.min_ctas = 2, .high_priority = true};
    std::vector<int> values(100'000, self.rank() + 1);
    stint::cuda::stream stream{self.gpu()};
    const auto data = nccl::allocate<int>(self.gpu(), values.size());
    nccl comm{self.setup, self.gpu()};
    self.gpu().copy(data.data(), values.data(), values.size() * sizeof(int), stream);
    {
      const auto registered = comm.register_buffer(data);
      comm.all_reduce(data, stream);
    }
    {
      const auto window = comm.register_window(data);
      comm.all_reduce(data, stream);
    }
    self.gpu().copy(values.data(), data.data(), values.size() * sizeof(int), stream);
    stream.synchronize();
    comm.wait();
    CHECK(std::ranges::count(values, 6) == 100'000);
    self.meet();
  });
}

TEST_CASE("a graph is replayed, and is released before its communicator goes") {
  on_processes(2, [](rank_process& self) {
    gpu_number number{self.gpu()};
    nccl comm{self.setup, self.gpu()};
    stint::reducer reducer{comm, {number.data.view()}};
    std::optional<test::graph> doubling;
    const auto hook = comm.on_release([&] { doubling.reset(); });
    CHECK(number.sum(comm) == 2);
    doubling.emplace(number.stream, [&] { reducer.finish(number.stream); });
    CHECK(number.get() == 2);
    for (int i = 0; i < 3; ++i) doubling->replay();  // Unseen by the communicator.
    comm.wait(number.stream);
    CHECK(number.get() == 16);
    self.meet();
    if (self.rank() == 0) {
      doubling->replay();
      comm.abort();
      number.stream.synchronize();
      doubling->replay();  // A framework may not have heard yet.
      number.stream.synchronize();
      CHECK_FAILS(regroup, "aborted", comm.wait());
      CHECK_FALSE(doubling.has_value());
    }
    self.meet();
  });
}

TEST_CASE("a relative that is destroyed takes neither its unseen work nor any graph with it") {
  on_processes(2, [](rank_process& self) {
    gpu_number number{self.gpu()};
    nccl world{self.setup, self.gpu()};
    std::optional<test::graph> doubling;
    const auto hook = world.on_release([&] { doubling.reset(); });
    {
      auto group = world.split(0, 0);
      CHECK(number.sum(group) == 2);
      doubling.emplace(number.stream, [&] { number.start_sum(group); });
      if (self.rank() == 1) self.meet();
      doubling->replay();
    }
    if (self.rank() == 0) self.meet();
    world.wait(number.stream);
    CHECK(number.get() == 4);
    CHECK(doubling.has_value());
    self.meet();
  });
}

TEST_CASE("a hook that ends first releases its graph, and an abort still ends the replay") {
  on_processes(2, [](rank_process& self) {
    gpu_number number{self.gpu()};
    self.setup.generation = 1;
    nccl world{self.setup, self.gpu()};
    CHECK(number.sum(world) == 2);
    self.meet();
    if (self.rank() == 0) {
      std::optional<test::graph> doubling;
      auto hook = world.on_release([&] {
        doubling.reset();
        throw std::runtime_error{"a hook may fail"};
      });
      doubling.emplace(number.stream, [&] { number.start_sum(world); });
      doubling->replay();
      hook.reset();
      CHECK_FALSE(doubling.has_value());
      world.abort();
      number.stream.synchronize();
    }
    self.meet();
  });
}

TEST_CASE("a capture without a release hook is refused") {
  on_processes(1, [](rank_process& self) {
    gpu_number number{self.gpu()};
    nccl comm{self.setup, self.gpu()};
    const test::graph empty{
        number.stream, [&] {
          CHECK_FAILS(stint::config_error, "no on_release hook", number.start_sum(comm));
          CHECK_FAILS(stint::config_error, "during its capture", comm.wait(number.stream));
        }};
    CHECK(number.sum(comm) == 1);
  });
}

TEST_CASE("a snapshot and a pending collective go on while the framework captures") {
  on_processes(2, [](rank_process& self) {
    const test::scratch_dir dir;
    gpu_number busy{self.gpu()};
    gpu_number captured{self.gpu(), 5};
    stint::state state;
    state.add("number", busy.data.view());
    stint::checkpointer saver{dir.store(), {}, self.gpu()};
    saver.reserve(state, {});
    nccl comm{self.setup, self.gpu()};
    CHECK(busy.sum(comm) == 2);
    if (self.rank() == 1) self.meet();
    busy.start_sum(comm);
    auto copy = saver.save(state, {}, {1, 1}, busy.stream);
    const test::graph work{captured.stream, [&] {
                             self.gpu().copy(busy.data.data(), captured.data.data(), sizeof(int),
                                             captured.stream);
                             if (self.rank() == 0) self.meet();
                             saver.flush();
                             comm.wait();
                           }};
    copy.wait();
    work.replay();
    captured.stream.synchronize();
    CHECK(busy.get() == 5);
    saver.restore(state);
    CHECK(busy.get() == 4);
    self.meet();
  });
}

TEST_SUITE_END();
