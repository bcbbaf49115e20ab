// A group's settings and windows, as far as only the doubles can tell what reached NCCL.
#include <fstream>
#include <thread>

#include <stint/testing/communicator_checks.hpp>
#include "../graph.hpp"
#include "../resizing.hpp"
#include "../spin.hpp"

using stint::config_error;
using stint::nccl;
using test::gpu_number;
using test::on_processes;
using test::rank_process;
using lines = std::vector<std::string>;

namespace {

/// What the doubles note in this process from now on.
class doubles_log {
 public:
  explicit doubles_log(const rank_process& self)
      : path_{self.directory + "/log" + std::to_string(self.rank())} {
    test::set_variable("DOUBLES_LOG", path_);
  }

  /// The rest of each line that has `word`.
  lines after(const std::string& word) const {
    lines found;
    std::ifstream file{path_};
    for (std::string line; std::getline(file, line);) {
      if (const auto at = line.find(word); at != std::string::npos) {
        found.push_back(line.substr(at + word.size()));
      }
    }
    return found;
  }

 private:
  std::string path_;
};

}  // namespace

TEST_SUITE_BEGIN("nccl_groups");

TEST_CASE("the world, planned splits and later splits each get their settings") {
  on_processes(2, [](rank_process& self) {
    const doubles_log log{self};
    self.setup.settings = {.min_ctas = 2, .max_ctas = 8, .traffic_class = 3};
    self.setup.splits = {{"experts", 0, {self.rank(), 2}, true, {.min_ctas = 16}},
                         {"data", 0, {self.rank(), 2}}};
    nccl world{self.setup, self.gpu()};
    auto experts = world.split(0, self.rank());
    const auto data = world.split(0, self.rank());
    const auto inherits = experts.split(0, 0);
    const auto own = world.split(0, 0, {.max_ctas = 4});
    CHECK(log.after("config ") == lines{"16 to 64 CTAs", "1 to 64 CTAs", "2 to 8 CTAs, class 3",
                                        "16 to 64 CTAs", "1 to 4 CTAs"});
    self.meet();
  });
}

TEST_CASE("a shrunk or grown world has its settings") {
  on_processes(3, [](rank_process& self) {
    const doubles_log log{self};
    self.setup.settings = {.max_ctas = 6, .high_priority = true};
    test::check_resizes(self, {{0, 1, 2}, {0, 1}, {0, 1, 2}}, {"created", "shrunk", "grown"});
    CHECK(log.after("config ") == lines(self.rank() == 2 ? 2 : 3, "1 to 6 CTAs"));
  });
}

TEST_CASE("bad settings are refused by name, before any rank waits") {
  on_processes(1, [](rank_process& self) {
    auto setup = self.setup;
    setup.settings = {.min_ctas = 8, .max_ctas = 4};
    CHECK_FAILS(config_error, "the max_ctas of the world is 4, but must be at least 8",
                nccl(setup, self.gpu()));
    setup.settings = {};
    setup.splits = {{"data", 0, {0, 1}, true, {.traffic_class = 256}}};
    CHECK_FAILS(config_error, "traffic_class of the group 'data' is 256", nccl(setup, self.gpu()));
    nccl world{self.setup, self.gpu()};
    CHECK_FAILS(config_error, "min_ctas of a split is 0", world.split(0, 0, {.min_ctas = 0}));
    CHECK(gpu_number{self.gpu()}.sum(world) == 1);
  });
}

TEST_CASE("only the kernels of a group with high priority have it, in their caller's order") {
  on_processes(2, [](rank_process& self) {
    const doubles_log log{self};
    gpu_number number{self.gpu()};
    nccl world{self.setup, self.gpu()};
    auto urgent = world.split(0, 0, {.high_priority = true});
    CHECK(number.sum(world) == 2);
    CHECK(log.after("with priority").empty());

    const test::spinning_kernel delay{self.gpu(), number.stream};
    number.start_sum(world);
    number.start_sum(urgent);
    number.start_sum(world);
    self.meet();
    CHECK(urgent.is_busy());
    delay.release();
    CHECK(number.get() == 16);
    CHECK(log.after("with priority").size() == 1);

    std::optional<test::graph> doubling;
    const auto hook = urgent.on_release([&] { doubling.reset(); });
    doubling.emplace(number.stream, [&] { number.start_sum(urgent); });
    urgent.replay(number.stream, [&] { doubling->replay(); });
    CHECK(number.get() == 32);
    self.meet();
  });
}

TEST_CASE("a group with high priority conforms, and can be aborted") {
  on_processes(2, [](rank_process& self) {
    self.setup.settings.high_priority = true;
    nccl comm{self.setup, self.gpu()};
    CHECK_NOTHROW(stint::testing::check_collectives(comm));
    self.meet();
    CHECK_NOTHROW(stint::testing::check_abort(comm));
  });
}

TEST_CASE("a window is symmetric, and is deregistered once its calls have ended") {
  on_processes(2, [](rank_process& self) {
    const doubles_log log{self};
    stint::cuda::stream stream{self.gpu()};
    const auto data = nccl::allocate<int>(self.gpu(), 2048);
    nccl comm{self.setup, self.gpu()};
    CHECK_FAILS(config_error, "4096", void(comm.register_window(stint::view{data}.slice(1, 8))));
    {
      const auto window = comm.register_window(data);
      comm.all_reduce(data, stream);
    }
    CHECK(log.after("window ") == lines{"of 8192 bytes, symmetric", "deregistered"});
    self.meet();
  });
}

TEST_CASE("an abort ends the registration of a window that a peer never joins") {
  on_processes(2, [](rank_process& self) {
    const auto data = nccl::allocate<int>(self.gpu(), 1024);
    nccl comm{self.setup, self.gpu()};
    if (self.rank() == 0) {
      const doubles_log log{self};
      const std::jthread aborter{[&] {
        while (log.after("window ").empty()) std::this_thread::yield();
        comm.abort();
      }};
      CHECK_FAILS(stint::regroup, "aborted", void(comm.register_window(data)));
    }
    self.meet();
  });
}

TEST_SUITE_END();
