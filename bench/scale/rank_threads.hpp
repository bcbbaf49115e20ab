#pragma once

#include <fmt/core.h>
#include <malloc.h>
#include <pthread.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <cstdio>
#include <cstdlib>
#include <deque>
#include <fstream>
#include <functional>
#include <string>
#include <vector>

#include <stint/core/detail/serial_executor.hpp>
#include <stint/core/detail/system.hpp>
#include <stint/core/error.hpp>

#include "rank_meter.hpp"
#include "throttle.hpp"

namespace scale {

/// Ends the benchmark from any thread. The other ranks would wait for ever for one that has failed.
[[noreturn]] inline void fail(const std::string& cause) {
  std::fflush(stdout);
  fmt::print(stderr, "error: {}\n", cause);
  std::_Exit(1);
}

/// The value of that name in a file such as /proc/meminfo.
inline double number_in(const char* path, const std::string& name) {
  std::ifstream file{path};
  double value = 0;
  for (std::string word; file >> word;) {
    if (word == name + ":") file >> value;
  }
  return value;
}

/// The training threads of all ranks, which go through the benchmark's phases together.
class rank_threads {
 public:
  using task = std::function<void(int rank)>;

  explicit rank_threads(int size) {
    require_thread_ids(size);
    make_room_for_threads();
    for (int rank = 0; rank < size; ++rank) ranks_.emplace_back().thread.post(own_descriptors);
  }

  throttle& gate() { return gate_; }
  rank_meter& meter(int rank) { return at(rank).meter; }

  /// The modelled time at which the last phase began for all ranks.
  nanoseconds phase_start() const { return phase_start_; }

  /// Runs `body` and then `afterwards` on the ranks [first, end), and gives the latest modelled
  /// moment at which a `body` has returned.
  moment run(int first, int end, const task& body, const task& afterwards = {}) {
    for (auto& each : ranks_) phase_start_ = std::max(phase_start_, each.meter.now().time);
    for (auto& each : ranks_) each.meter.begin_phase(phase_start_);
    gate_.narrow();
    for (int rank = first; rank < end; ++rank)
      at(rank).thread.post([&, rank] { run_as(rank, body, afterwards); });
    moment latest;
    for (int rank = first; rank < end; ++rank) {
      await(at(rank).thread);
      latest = std::max(latest, at(rank).done);
    }
    return latest;
  }

 private:
  struct rank_thread {
    rank_meter meter;
    moment done;
    stint::detail::serial_executor thread{"rank"};
  };

  /// Running out of them would strike every program on the machine.
  static void require_thread_ids(int size) {
    constexpr int per_rank = 6;
    const auto ids = std::stoi(stint::detail::first_line_of("/proc/sys/kernel/pid_max"));
    const auto most = (ids - 2000) / per_rank;
    if (size <= most) return;
    throw stint::config_error{fmt::format(
        "a rank has {} threads, so kernel.pid_max leaves room for {} ranks", per_rank, most)};
  }

  /// Stacks without guard pages merge into few mappings, of which a process may have 65,530.
  static void make_room_for_threads() {
    pthread_attr_t small{};
    ::pthread_attr_init(&small);
    ::pthread_attr_setstacksize(&small, std::size_t{512} << 10U);
    ::pthread_attr_setguardsize(&small, 0);
    ::pthread_setattr_default_np(&small);
    // NOLINTBEGIN(concurrency-mt-unsafe): there is one thread so far.
    ::mallopt(M_ARENA_MAX, 4);
    ::mallopt(M_MMAP_THRESHOLD, 32 << 20);
    // NOLINTEND(concurrency-mt-unsafe)
    rlimit files{};
    ::getrlimit(RLIMIT_NOFILE, &files);
    files.rlim_cur = files.rlim_max;
    ::setrlimit(RLIMIT_NOFILE, &files);
  }

  /// Gives this thread, and those that it starts, a table of descriptors as a process would have.
  static void own_descriptors() {
    if (::close_range(3, ~0U, CLOSE_RANGE_UNSHARE) != 0)
      fail("the benchmark needs close_range, of Linux 5.9: " + stint::detail::errno_text());
  }

  rank_thread& at(int rank) { return ranks_[static_cast<std::size_t>(rank)]; }

  void run_as(int rank, const task& body, const task& afterwards) try {
    auto& self = at(rank);
    gate_.enter();
    const stint::detail::scope_exit leave{[&] { gate_.leave(); }};
    const rank_meter::attached attachment{self.meter, self.meter.expect_thread()};
    body(rank);
    self.done = self.meter.now();
    if (afterwards) afterwards(rank);
  } catch (const std::exception& problem) {
    fail(fmt::format("rank {}: {}", rank, problem.what()));
  }

  /// If the ranks at work use no processor, they are waiting for others.
  void await(const stint::detail::serial_executor& thread) {
    constexpr std::chrono::milliseconds patience{20};
    const auto used = [] {
      return read_clock(CLOCK_PROCESS_CPUTIME_ID) - read_clock(CLOCK_THREAD_CPUTIME_ID);
    };
    while (!thread.drain(patience)) {
      if (number_in("/proc/meminfo", "MemAvailable") < 512 << 10)
        fail("the machine's memory is running out; give fewer --ranks or --tensors");
      const auto before = used();
      if (!thread.drain(patience) && used() - before < patience / 10) gate_.widen();
    }
  }

  throttle gate_;
  nanoseconds phase_start_{};
  std::deque<rank_thread> ranks_;
};

}  // namespace scale
