#include <set>
#include <stint/core/within_cap.hpp>
#include <stint/health/detail/checks/known_product.hpp>
#include <stint/health/detail/checks/pair_results.hpp>
#include <stint/health/detail/domain_findings.hpp>
#include <stint/health/detail/monitor/host_resources.hpp>
#include <stint/health/detail/monitor/kernel_log.hpp>
#include <stint/health/detail/straggler_watch.hpp>

#include "support.hpp"

using namespace stint::detail;
using stint::check_status;
using stint::remedy;
using stint::seconds;

namespace {

remedy advice_for(const std::string& report) {
  return findings_in_kernel_log({"NVRM: Xid (PCI:0000:3b:00): " + report}, {}).at(0).advice;
}

/// The step at which a rank is named, whose time is `own` in one of `every` steps.
std::optional<int> named_at(double own, double peers, int every = 1) {
  straggler_watch watch{1.2};
  for (int step = 1; step <= 1000; ++step) {
    const auto mine = bucket_of(seconds{step % every == 0 ? own : peers});
    histogram all{{bucket_of(seconds{peers}), 3}};
    ++all[mine];
    if (watch.note(mine, all)) return step;
  }
  return std::nullopt;
}

std::vector<check_status> verdicts(int size, const std::function<std::string(int, int)>& outcome) {
  std::vector<std::string> places(static_cast<std::size_t>(size));
  for (int rank = 0; auto& each : places) each = std::to_string(rank++) + "\n";
  pair_results results{places};
  for (int round = 0; round < results.rounds(); ++round) {
    std::vector<std::string> outcomes(places.size());
    for (int rank = 0; auto& each : outcomes) {
      const int partner = results.partner_of(rank, round);
      CHECK(partner != rank);
      if (partner < size) CHECK(results.partner_of(partner, round) == rank);
      each = outcome(rank++, partner);
    }
    results.add(round, outcomes);
  }
  std::vector<check_status> all(places.size());
  for (int rank = 0; auto& each : all) each = results.verdict_on(rank++).status;
  return all;
}

}  // namespace

TEST_SUITE_BEGIN("health");

TEST_CASE("an Xid's class gives the advice") {
  CHECK(advice_for("79, GPU has fallen off the bus.") == remedy::evict);
  CHECK(advice_for("13, pid=1, Graphics Exception") == remedy::restart);
  CHECK(advice_for("63, Row Remapper: New row marked") == remedy::ignore);
  CHECK(advice_for("145, RLW_SRC_TRACK Nonfatal XC0 i0 Link 04") == remedy::ignore);
  CHECK(advice_for("145, RLW_SRC_TRACK Fatal XC0 i0 Link -1") == remedy::evict);
  CHECK(advice_for("154, GPU recovery action changed from 0x0 (None) to 0x2 (Reboot)") ==
        remedy::evict);
  CHECK(advice_for("154, GPU recovery action changed from 0x1 (Reset) to 0x0 (None)") ==
        remedy::ignore);
  CHECK(advice_for("154, GPU recovery action changed from 0x0 (None) to 0x3 (Drain P2P)") ==
        remedy::ignore);
  CHECK(advice_for("154, GPU recovery action changed from 0x3 (Drain P2P) to 0x1 (Reset)") ==
        remedy::evict);
}

TEST_CASE("a process minds only the Xids of its own GPU") {
  const std::vector<std::string> lines{"NVRM: Xid (PCI:0000:3b:00): 79, gone"};
  CHECK(findings_in_kernel_log(lines, {"0000:3b:00.0", false}).size() == 1);
  CHECK(findings_in_kernel_log(lines, {"0000:4b:00.0", true}).empty());
}

TEST_CASE("a log is followed through a line in pieces and a rotation") {
  const test::scratch_dir dir;
  std::ofstream{dir.path("log")} << "one\ntw";
  kernel_log log{dir.path("log")};
  CHECK(log.new_lines() == std::vector<std::string>{"one"});
  std::ofstream{dir.path("log"), std::ios::app} << "o\n";
  std::filesystem::rename(dir.path("log"), dir.path("log.1"));
  std::ofstream{dir.path("log")} << "three\n";
  CHECK(log.new_lines() == std::vector<std::string>{"two", "three"});
}

TEST_CASE("scarce memory is reported once") {
  const test::scratch_dir dir;
  std::ofstream{dir.path("meminfo")} << "MemTotal: 1024000 kB\nMemAvailable: 10240 kB\n";
  resource_watch watch{{}, dir.path("meminfo"), dir.path("no nodes")};
  CHECK(watch.poll().at(0).evidence == "the host's memory has 10 of 1000 MiB left");
  CHECK(watch.poll().empty());
}

TEST_CASE("free memory of a GPU's NUMA node is not the host's") {
  const test::scratch_dir dir;
  const auto put = [&](const char* key, const char* text) {
    dir.store().create(key, bytes_of(text));
  };
  put("meminfo", "MemTotal: 3072000 kB\nMemAvailable: 2058240 kB\n");
  put("has_memory", "0,2\n");
  put("has_cpu", "0\n");
  put("node2/meminfo", "Node 2 MemTotal: 2048000 kB\nNode 2 MemFree: 2048000 kB\n");
  resource_watch watch{{}, dir.path("meminfo"), dir.path()};
  CHECK(watch.poll().at(0).evidence == "the host's memory has 10 of 1000 MiB left");
}

TEST_CASE("only what a node finds alone in its NVLink domain counts against it") {
  const test::scratch_dir dir;
  const auto on = [&](const char* domain, const char* node) {
    return domain_findings{dir.store(), {domain, node, node}, seconds{600}};
  };
  const auto mine = on("rack", "a");
  const auto contained = mine.kind_of({"xid", "Xid 94 x1 on 0008:01:00"});
  mine.note(contained, 1);
  mine.note(mine.kind_of({"xid", "Xid 31 x1 on 0008:01:00"}), 2);
  on("another rack", "b").note(contained, 1);
  CHECK(mine.generations_alone() == std::set<std::string>{"1", "2"});
  on("rack", "c").note(contained, 1);
  CHECK(mine.generations_alone() == std::set<std::string>{"2"});
  CHECK(mine.kind_of({"gpu_recovery", "GPU 0008:01:00.0 needs a reset"}).empty());
  CHECK(on("", "d").kind_of({"xid", "Xid 94 x1 on 0008:01:00"}).empty());
}

TEST_CASE("one wrong element of a product is found") {
  constexpr std::size_t n = 16;
  const known_product problem{n};
  std::vector<float> a(n * n);
  std::vector<float> b(n * n);
  std::vector<float> c(n * n);
  problem.fill(0, std::span{a});
  problem.fill(1, std::span{b});
  for (std::size_t i = 0; i < n * n * n; ++i)
    c[i / n] += a[i / n / n * n + i % n] * b[i % n * n + i / n % n];
  CHECK(!problem.fault_in(c));
  c[37] += 1;
  CHECK(problem.fault_in(c));
}

TEST_CASE("a straggler is one that is late by much, and nearly always") {
  CHECK(named_at(0.13, 0.1) == 24);
  CHECK(!named_at(0.11, 0.1));
  CHECK(!named_at(0.5, 0.1, 2));
  CHECK(!named_at(0.002, 0.001));
}

TEST_CASE("pairs tell a bad host from a bad link") {
  using enum check_status;
  for (int size = 4; size < 12; ++size) {
    for (int bad = 0; bad < size; ++bad) {
      std::vector expected(static_cast<std::size_t>(size), pass);
      expected[static_cast<std::size_t>(bad)] = fail;
      CHECK(verdicts(size, [&](int a, int b) { return a == bad || b == bad ? "1" : "100"; }) ==
            expected);
    }
  }
  CHECK(verdicts(4, [](int a, int b) { return a + b == 1 ? "!cut" : "100"; }) ==
        std::vector{warn, warn, pass, pass});
  CHECK(verdicts(4, [](int, int) { return "!cut"; }) == std::vector(4, warn));
}

TEST_CASE("a cap holds although all try at once") {
  std::atomic<int> taken = 0;
  std::atomic<int> kept = 0;
  test::on_ranks(16, [&](int) {
    const auto take = [&] {
      std::this_thread::sleep_for(std::chrono::milliseconds{5});
      ++taken;
    };
    if (stint::change_within_cap(3, [&] { return taken.load(); }, take, [&] { --taken; })) ++kept;
  });
  CHECK(taken == kept);
  CHECK(kept >= 1);
  CHECK(kept <= 3);
}

TEST_CASE("a node gets two restarts") {
  CHECK(stint::default_policy({"xid", "", remedy::restart, 1}) == remedy::restart);
  CHECK(stint::default_policy({"xid", "", remedy::restart, 2}) == remedy::evict);
}

TEST_CASE("a GPU that has fallen off the bus is found without an Xid") {
  for (const auto& lines : std::vector<std::vector<std::string>>{
           {"[1.5] NVRM: The NVIDIA GPU 0000:3b:00.0", " NVRM: (PCI ID: 10de:2330) installed has",
            " NVRM: fallen off the bus and is not responding to commands."},
           {R"(4,9,15,-;NVRM: The NVIDIA GPU 0000:3b:00.0\x0aNVRM: fallen off the bus and is not)"},
           {"NVRM: GPU 3b:00.0: GPU has fallen off the bus."}}) {
    CHECK(findings_in_kernel_log(lines, {"0000:3b:00.0", false}).at(0).advice == remedy::evict);
    CHECK(findings_in_kernel_log(lines, {"0000:4b:00.0", true}).empty());
  }
}

TEST_SUITE_END();
