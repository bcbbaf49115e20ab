// The versions and variables of NCCL that decide whether a communicator can be aborted.
#include <fstream>
#include <future>

#include "processes.hpp"
#include "spin.hpp"

using stint::nccl;
using test::gpu_number;
using test::on_processes;
using test::rank_process;
using test::set_variable;

TEST_SUITE_BEGIN("nccl_settings");

TEST_CASE("blocking communicators are refused, however NCCL is told to make them") {
  for (const std::string value : {"1", "1\r", " 0x1 # for debugging"}) {
    on_processes(1, [&](rank_process& self) {
      const auto file = self.directory + "/nccl.conf";
      std::ofstream{file} << "NCCL_DEBUG=WARN\nNCCL_COMM_BLOCKING=" << value << '\n';
      value == "1" ? set_variable("NCCL_COMM_BLOCKING", value)
                   : set_variable("NCCL_CONF_FILE", file);
      CHECK_FAILS(stint::config_error, "NCCL_COMM_BLOCKING", nccl(self.setup, self.gpu()));
    });
  }
}

TEST_CASE("collectives on two communicators start in the order of their calls") {
  on_processes(2, [](rank_process& self) {
    set_variable("DOUBLES_FULL_GPU", "1");
    self.setup.timeout = stint::seconds{20};
    gpu_number first{self.gpu()};
    gpu_number second{self.gpu()};
    nccl world{self.setup, self.gpu()};
    auto group = world.split(0, 0);
    CHECK(first.sum(world) + second.sum(group) == 4);
    // Each rank has another of the two held up, so that the free one would take the GPU.
    const test::spinning_kernel delay{self.gpu(), (self.rank() == 0 ? first : second).stream};
    first.start_sum(world);
    second.start_sum(group);
    self.meet();
    delay.release();
    world.wait();
    group.wait();
    CHECK(first.get() + second.get() == 8);
    self.meet();
  });
}

TEST_CASE("a version whose symmetric kernels ignore an abort does not run them") {
  on_processes(2, [](rank_process& self) {
    set_variable("DOUBLES_NCCL_VERSION", "22903");
    self.setup.abort_timeout = stint::seconds{10};
    stint::cuda::stream stream{self.gpu()};
    const auto data = nccl::allocate<int>(self.gpu(), 1);
    nccl comm{self.setup, self.gpu()};
    const auto window = comm.register_window(data);
    if (self.rank() == 0) {
      comm.all_reduce(data, stream);
      comm.abort();
      CHECK_FAILS(stint::regroup, "aborted", comm.wait());
    }
    self.meet();
  });
}

TEST_CASE("a version that crashes at an abort is never aborted") {
  on_processes(2, [](rank_process& self) {
    set_variable("DOUBLES_NCCL_VERSION", "22807");
    self.setup.abort_timeout = stint::seconds{0.5};
    gpu_number number{self.gpu()};
    {
      nccl ends_in_order{self.setup, self.gpu()};
      CHECK(number.sum(ends_in_order) == 2);
    }
    nccl comm{self.setup, self.gpu()};
    if (self.rank() == 1) return self.meet();
    number.start_sum(comm);
    comm.abort();
    CHECK_FAILS(stint::fatal_error, "NCCL 2.28.7 can crash", comm.wait());
    self.meet();
    test::exit_process();
  });
}

TEST_CASE("the program's own choice of a variable stands, and so does its wish for none") {
  on_processes(1, [](rank_process& self) {
    const auto variable = [](const char* name) {
      return stint::environment::of_process().text(name).value_or("unset");
    };
    set_variable("NCCL_RUNTIME_CONNECT", "1");
    self.setup.tune_nccl = false;
    const nccl untouched{self.setup, self.gpu()};
    CHECK(variable("NCCL_LAUNCH_ORDER_IMPLICIT") == "unset");
    self.setup.tune_nccl = true;
    const nccl tuned{self.setup, self.gpu()};
    CHECK(variable("NCCL_LAUNCH_ORDER_IMPLICIT") == "1");
    CHECK(variable("NCCL_RUNTIME_CONNECT") == "1");
  });
}

TEST_CASE("launches are not ordered where that would make each wait for the last one's end") {
  on_processes(1, [](rank_process& self) {
    set_variable("DOUBLES_DRIVER_VERSION", "12020");
    const nccl world{self.setup, self.gpu()};
    CHECK_FALSE(stint::environment::of_process().text("NCCL_LAUNCH_ORDER_IMPLICIT"));
  });
}

TEST_SUITE_END();
