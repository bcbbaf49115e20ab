// Large transfers within a host, which the receiver copies straight from the sender's memory.
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/prctl.h>
#include <sys/syscall.h>

#include <latch>
#include <numeric>

#include "on_hosts.hpp"
#include "support.hpp"

namespace {

std::vector<int> counting(std::size_t bytes, int first) {
  std::vector<int> values(bytes / sizeof(int));
  std::iota(values.begin(), values.end(), first);
  return values;
}

/// Only a pipe that both ends have opened takes offers.
void open_pipes(stint::host& comm, stint::cpu::stream& stream) {
  for (int round = 0; round < 2; ++round) comm.barrier(stream);
  comm.wait();
}

/// As a ptrace policy would, for this thread and those that it starts. An emulator may not allow
/// it.
bool forbid_reading_other_processes() {
  std::array<sock_filter, 4> rules{{{BPF_LD | BPF_W | BPF_ABS, 0, 0, offsetof(seccomp_data, nr)},
                                    {BPF_JMP | BPF_JEQ | BPF_K, 0, 1, SYS_process_vm_readv},
                                    {BPF_RET | BPF_K, 0, 0, SECCOMP_RET_ERRNO | EPERM},
                                    {BPF_RET | BPF_K, 0, 0, SECCOMP_RET_ALLOW}}};
  const sock_fprog filter{rules.size(), rules.data()};
  return ::prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0 &&
         ::prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter) == 0;
}

}  // namespace

TEST_SUITE_BEGIN("shared_pipe");

TEST_CASE("a send that the ring can hold ends before its receive, and may then be overwritten") {
  constexpr std::size_t bytes = 700'000;
  std::latch sent{1};
  test::on_hosts("aa", [&](stint::host& comm) {
    stint::cpu::stream stream;
    open_pipes(comm, stream);
    auto data = counting(bytes, comm.rank());
    if (comm.rank() == 1) sent.wait();
    for (const int first : {0, 7}) {
      comm.rank() == 0 ? comm.send(data, 1, stream) : comm.receive(data, 0, stream);
      comm.wait();
      CHECK(data == counting(bytes, first));
      if (comm.rank() == 1 || first != 0) continue;
      std::iota(data.begin(), data.end(), 7);
      sent.count_down();
    }
  });
}

TEST_CASE("what an aborted sender has offered is never received") {
  std::latch begun{1};
  std::latch overwritten{1};
  test::on_hosts("aa", [&](stint::host& comm) {
    stint::cpu::stream stream;
    open_pipes(comm, stream);
    auto data = counting(std::size_t{4} << 20U, 0);
    std::array token{0};
    if (comm.rank() == 0) {
      comm.send_receive(std::array<stint::outgoing, 2>{{{token, 1}, {data, 1}}}, {}, stream);
      begun.wait();
      comm.abort();
      CHECK_FAILS(stint::regroup, "aborted", comm.wait());
      std::ranges::fill(data, -1);
      overwritten.count_down();
      return;
    }
    comm.receive(token, 0, stream);
    comm.wait();
    begun.count_down();
    overwritten.wait();
    comm.receive(data, 0, stream);
    CHECK_FAILS(stint::regroup, "lost rank 0", comm.wait());
  });
}

TEST_CASE("where the kernel refuses the copy, the data goes through the ring") {
  constexpr std::size_t bytes = 5'000'000;
  test::on_hosts("aa", [&](stint::host& comm) {
    WARN(forbid_reading_other_processes());
    stint::cpu::stream stream;
    open_pipes(comm, stream);
    const int peer = 1 - comm.rank();
    for (const int first : {0, 10}) {
      const auto mine = counting(bytes, first + comm.rank());
      auto theirs = counting(bytes, -1);
      comm.send_receive(mine, peer, theirs, peer, stream);
      comm.wait();
      CHECK(theirs == counting(bytes, first + peer));
    }
  });
}

TEST_SUITE_END();
