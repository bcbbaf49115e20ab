#include "processes.hpp"

#include <sys/prctl.h>
#include <sys/wait.h>

#include <atomic>
#include <csignal>
#include <cstdlib>
#include <iostream>
#include <iterator>

namespace test {
namespace {

std::atomic<bool> an_assertion_failed = false;
int gpus = 0;

pid_t start(const std::function<void()>& body) {
  std::cout.flush();
  const pid_t child = ::fork();
  if (child != 0) return child;
  ::prctl(PR_SET_PDEATHSIG, SIGKILL);
  an_assertion_failed = false;
  exit_process(stint::guarded_main(body));
}

int status_of(pid_t child) {
  int status = 0;
  ::waitpid(child, &status, 0);
  return WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
}

/// Skips the whole run if there is no GPU, and tells a child process of its failed assertions.
struct listener final : doctest::IReporter {
  explicit listener(const doctest::ContextOptions& /*options*/) {}

  void test_run_start() override {
    gpus = status_of(start([] {
      int count = 0;
      exit_process(cudaGetDeviceCount(&count) == cudaSuccess ? count : 0);
    }));
    if (gpus > 0) return;
    std::cout << "skipped: there is no GPU" << std::endl;  // NOLINT(performance-avoid-endl)
    std::_Exit(77);
  }

  void log_assert(const doctest::AssertData& result) override {
    if (result.m_failed) an_assertion_failed = true;
  }

  void report_query(const doctest::QueryData& /*data*/) override {}
  void test_run_end(const doctest::TestRunStats& /*stats*/) override {}
  void test_case_start(const doctest::TestCaseData& /*data*/) override {}
  void test_case_reenter(const doctest::TestCaseData& /*data*/) override {}
  void test_case_end(const doctest::CurrentTestCaseStats& /*stats*/) override {}
  void test_case_exception(const doctest::TestCaseException& /*what*/) override {}
  void subcase_start(const doctest::SubcaseSignature& /*which*/) override {}
  void subcase_end() override {}
  void log_message(const doctest::MessageData& /*data*/) override {}
  void test_case_skipped(const doctest::TestCaseData& /*data*/) override {}
};

REGISTER_LISTENER("processes", 1, listener);

}  // namespace

ending in_a_process(const std::function<void()>& body) {
  const scratch_dir dir;
  const int status = status_of(start([&] {
    if (std::freopen(dir.path("errors").c_str(), "w", stderr) != nullptr) body();
  }));
  std::ifstream errors{dir.path("errors")};
  return {status, {std::istreambuf_iterator<char>{errors}, {}}};
}

void exit_process(int status) {
  std::cout.flush();
  std::_Exit(an_assertion_failed ? 1 : status);
}

void set_variable(const std::string& name, const std::string& value) {
  ::setenv(name.c_str(), value.c_str(), 1);  // NOLINT(concurrency-mt-unsafe): before any thread.
}

void on_processes(int size, const std::function<void(rank_process&)>& body) {
  const scratch_dir dir;
  std::vector<pid_t> children;
  children.reserve(static_cast<std::size_t>(size));
  for (int rank = 0; rank < size; ++rank) {
    children.push_back(start([&] {
      set_variable("NCCL_SOCKET_IFNAME", "lo");
      set_variable("NCCL_NET", "Socket");
      set_variable("NCCL_RAS_ENABLE", "0");
      if (size > gpus) {
        set_variable("NCCL_HOSTID", "rank-" + std::to_string(rank));
        set_variable("NCCL_MNNVL_ENABLE", "0");
        set_variable("NCCL_NVLS_ENABLE", "0");
      }
      rank_process self{stint::bootstrap_through(dir.store(), rank, size, stint::seconds{60}),
                        dir.path()};
      body(self);
    }));
  }
  for (const auto child : children) CHECK(status_of(child) == 0);
}

}  // namespace test
