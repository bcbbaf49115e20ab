// Times the control plane alone: thousands of members, each with the real protocol, threads, TLS
// and sockets, and a real directory for the records. They are packed into processes of 128, but the
// first coordinator has one to itself, so that it can be killed. Prints one JSON object.
#include <fmt/core.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/wait.h>

#include <array>
#include <atomic>
#include <csignal>
#include <string>
#include <thread>
#include <vector>

#include <stint/elastic/detail/agent.hpp>
#include <stint/launch/guarded_main.hpp>
#include <stint/store/directory.hpp>

namespace {

using namespace stint::detail;
using stint::seconds;

constexpr int members_per_process = 128;

/// In memory that all processes share.
struct scoreboard {
  std::atomic<int> processes_ready;
  std::atomic<bool> go;
  std::atomic<bool> has_claim;
  /// By how many ranks are missing: the members that have completed a vote.
  std::array<std::atomic<int>, 3> voted;
  std::atomic<int> generations;
};

void await(const std::function<bool()>& condition) {
  const auto deadline = deadline_after(seconds{120});
  while (!condition()) {
    if (clock::now() > deadline) throw stint::error{"the members did not get there in 120 s"};
    std::this_thread::sleep_for(seconds{0.002});
  }
}

void be_member(const std::string& folder, int ranks, scoreboard& score) {
  const process self{{random_bits() | 1U, "127.0.0.1"}, 0,          "host", "",
                     process_mark::of_self(),           unix_time()};
  const auto count_generations = [&](const stint::event& news) {
    if (news.name == "generation") ++score.generations;
  };
  agent control{{stint::directory_store{folder},
                 self,
                 "the benchmark's secret",
                 {{.ranks = ranks}},
                 1,
                 count_generations}};
  for (std::int64_t last = 0; const auto place = control.await_generation(last);) try {
      last = place->generation;
      control.round(last, round_kind::step, tally::of(place->rank(), "yes"));
      ++score.voted.at(static_cast<std::size_t>(ranks - place->size));
    } catch (const stint::regroup&) {  // NOLINT(bugprone-empty-catch): on to the next one.
    }
}

pid_t start_process(const std::string& folder, int members, int ranks, scoreboard& score,
                    const std::atomic<bool>& signal) {
  const pid_t pid = ::fork();
  if (pid != 0) return pid;
  ::prctl(PR_SET_PDEATHSIG, SIGKILL);
  const tls_context loads_openssl{""};
  ++score.processes_ready;
  await([&] { return signal.load(); });
  std::vector<std::jthread> threads;
  threads.reserve(static_cast<std::size_t>(members));
  for (int i = 0; i < members; ++i) threads.emplace_back([&] { be_member(folder, ranks, score); });
  threads.clear();
  std::_Exit(0);
}

void measure(const std::string& folder, int ranks) {
  rlimit files{};
  ::getrlimit(RLIMIT_NOFILE, &files);
  files.rlim_cur = files.rlim_max;
  ::setrlimit(RLIMIT_NOFILE, &files);
  auto& score = *new (::mmap(nullptr, sizeof(scoreboard), PROT_READ | PROT_WRITE,
                             MAP_SHARED | MAP_ANONYMOUS, -1, 0)) scoreboard{};

  std::vector<pid_t> pids{start_process(folder, 1, ranks, score, score.go)};
  const scope_exit end_all{[&] {
    for (const pid_t pid : pids) ::kill(pid, SIGKILL);
    for (const pid_t pid : pids) ::waitpid(pid, nullptr, 0);
  }};
  pids.push_back(start_process(folder, 1, ranks, score, score.has_claim));
  for (int left = ranks - 2; left > 0; left -= members_per_process) {
    pids.push_back(
        start_process(folder, std::min(left, members_per_process), ranks, score, score.has_claim));
  }
  await([&] { return score.processes_ready == std::ssize(pids); });

  const auto start = time_taken([&] {
    score.go = true;
    await([&] { return !stint::directory_store{folder}.list("generations").empty(); });
    score.has_claim = true;
    await([&] { return score.voted[0] == ranks; });
  });
  const auto regroup_after_killing = [&](pid_t pid, std::size_t missing) {
    std::this_thread::sleep_for(seconds{1});
    return time_taken([&] {
      ::kill(pid, SIGKILL);
      await([&] { return score.voted.at(missing) == ranks - static_cast<int>(missing); });
    });
  };
  const auto without_coordinator = regroup_after_killing(pids[0], 1);
  const auto without_member = regroup_after_killing(pids[1], 2);
  fmt::print(R"({{"start": {}, "coordinator": {}, "member": {}, "generations": {}}})"
             "\n",
             start.count(), without_coordinator.count(), without_member.count(),
             score.generations.load());
}

}  // namespace

int main(int argc, char** argv) {
  return stint::guarded_main([&] {
    const int ranks = argc == 3 ? static_cast<int>(std::strtol(argv[2], nullptr, 10)) : 0;
    if (ranks < 3) throw stint::config_error{"usage: membership_bench NEW_DIRECTORY MEMBERS"};
    measure(argv[1], ranks);
  });
}
