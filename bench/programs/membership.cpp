// Times the control plane alone: thousands of members, each with the real protocol, TLS and
// sockets, and a real directory for the records. Up to 256 share a process and its two threads, but
// the two that get killed have their own. The clock starts when all are about to join, and stops
// when all have completed a vote. Prints one JSON object.
#include <fmt/core.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/wait.h>

#include <array>
#include <atomic>
#include <csignal>
#include <list>
#include <string>
#include <thread>
#include <vector>

#include <stint/elastic/detail/membership/runtime.hpp>
#include <stint/launch/guarded_main.hpp>
#include <stint/store/directory.hpp>

namespace {

using namespace stint::detail;
using stint::seconds;

constexpr int members_per_process = 256;

/// How the benchmark starts its processes and sees their progress. It is in memory that all share.
struct shared_counters {
  std::atomic<int> ready;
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

/// A member without a training thread, which votes once in each generation.
class voter final : public protocol_runtime {
 public:
  voter(control_threads& threads, const std::string& folder, int ranks, shared_counters& counters)
      : protocol_runtime{threads,
                         {stint::directory_store{folder},
                          {{random_bits() | 1U, "127.0.0.1"},
                           0,
                           "host",
                           "",
                           process_mark::of_self(),
                           unix_time()},
                          "the benchmark's secret",
                          {{.ranks = ranks}}}},
        counters_{&counters} {}

 private:
  void generation_began(const local_view& view) override {
    missing_ = static_cast<std::size_t>(shape().ranks - view.size);
    post([generation = view.generation, yes = vote_set::of(view.rank(), "yes")](protocol& machine) {
      machine.vote(generation, round_kind::step, yes);
    });
  }

  void vote_decided(const std::optional<vote_set>& votes) override {
    if (votes) ++counters_->voted.at(missing_);
  }

  void report(stint::event news) override {
    if (news.name == "generation") ++counters_->generations;
  }

  void failed(const std::exception_ptr& why) override { std::rethrow_exception(why); }
  void must_restart(const std::string& why) override { throw stint::error{why}; }
  void ended(std::int64_t /*generation*/, const fault& /*why*/, bool /*is_witness*/) override {}
  void section_changed(bool /*anybody*/) override {}
  void must_save(const save_request& /*request*/) override {}
  void finished() override {}

  shared_counters* counters_;
  std::size_t missing_ = 0;
};

pid_t start_process(const std::string& folder, int members, int ranks, shared_counters& counters,
                    const std::atomic<bool>& signal) {
  const pid_t pid = ::fork();
  if (pid != 0) return pid;
  ::prctl(PR_SET_PDEATHSIG, SIGKILL);
  control_threads threads;
  std::list<voter> voters;
  for (int i = 0; i < members; ++i) voters.emplace_back(threads, folder, ranks, counters).start();
  counters.ready += members;
  await([&] { return signal.load(); });
  threads.network.start("stint-control");
  while (true) ::pause();
}

void measure(const std::string& folder, int ranks) {
  rlimit files{};
  ::getrlimit(RLIMIT_NOFILE, &files);
  files.rlim_cur = files.rlim_max;
  ::setrlimit(RLIMIT_NOFILE, &files);
  auto& counters = *new (::mmap(nullptr, sizeof(shared_counters), PROT_READ | PROT_WRITE,
                                MAP_SHARED | MAP_ANONYMOUS, -1, 0)) shared_counters{};

  std::vector<pid_t> pids{start_process(folder, 1, ranks, counters, counters.go)};
  const scope_exit end_all{[&] {
    for (const pid_t pid : pids) ::kill(pid, SIGKILL);
    for (const pid_t pid : pids) ::waitpid(pid, nullptr, 0);
  }};
  pids.push_back(start_process(folder, 1, ranks, counters, counters.has_claim));
  for (int left = ranks - 2; left > 0; left -= members_per_process) {
    pids.push_back(start_process(folder, std::min(left, members_per_process), ranks, counters,
                                 counters.has_claim));
  }
  await([&] { return counters.ready == ranks; });

  const auto start = time_taken([&] {
    counters.go = true;
    await([&] { return !stint::directory_store{folder}.list("generations").empty(); });
    counters.has_claim = true;
    await([&] { return counters.voted[0] == ranks; });
  });
  const auto regroup_after_killing = [&](pid_t pid, std::size_t missing) {
    std::this_thread::sleep_for(seconds{1});
    return time_taken([&] {
      ::kill(pid, SIGKILL);
      await([&] { return counters.voted.at(missing) == ranks - static_cast<int>(missing); });
    });
  };
  const auto without_coordinator = regroup_after_killing(pids[0], 1);
  const auto without_member = regroup_after_killing(pids[1], 2);
  fmt::print(R"({{"start": {}, "coordinator": {}, "member": {}, "generations": {}}})"
             "\n",
             start.count(), without_coordinator.count(), without_member.count(),
             counters.generations.load());
}

}  // namespace

int main(int argc, char** argv) {
  return stint::guarded_main([&] {
    const int ranks = argc == 3 ? static_cast<int>(std::strtol(argv[2], nullptr, 10)) : 0;
    if (ranks < 3) throw stint::config_error{"usage: membership_bench NEW_DIRECTORY MEMBERS"};
    measure(argv[1], ranks);
  });
}
