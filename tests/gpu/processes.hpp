#pragma once

#include <functional>
#include <optional>
#include <string>

#include <stint/comm/nccl.hpp>

#include "common/mirrored.hpp"
#include "unit/support.hpp"

namespace test {

struct ending {
  int status;  ///< 128 plus the signal, if one ended it.
  std::string errors;
};

/// Runs `body` in a child process, which fails if an assertion in it does.
ending in_a_process(const std::function<void()>& body);

/// Ends such a process at once, running no destructor.
[[noreturn]] void exit_process(int status = 0);

void set_variable(const std::string& name, const std::string& value);

/// One of several processes. If they must share GPUs, each poses as a host of its own.
struct rank_process {
  stint::bootstrap setup;
  std::string directory;

  int rank() const { return setup.rank; }
  stint::cuda gpu() const { return stint::cuda::for_local_rank(setup.rank); }
  void meet() const { setup.exchange(""); }

  /// For a meeting of other ranks, under another `name`.
  stint::bootstrap regrouped(const std::string& name, int rank, int size) const {
    return stint::bootstrap_through(stint::directory_store{directory + "/" + name}, rank, size,
                                    setup.timeout);
  }
};

void on_processes(int size, const std::function<void(rank_process&)>& body);

/// A number on the GPU, and a stream to use it on.
struct gpu_number {
  explicit gpu_number(const stint::cuda& gpu, int value = 1) : stream{gpu}, data{gpu, 1} {
    set(value);
  }

  void set(int value) {
    data.write(stream, [&](auto mine) { mine[0] = value; });
  }

  int get() { return data.read(stream)[0]; }
  void start_sum(stint::nccl& comm) { comm.all_reduce(data.view(), stream); }

  int sum(stint::nccl& comm, int mine = 1) {
    set(mine);
    start_sum(comm);
    comm.wait();
    return get();
  }

  stint::cuda::stream stream;
  mirrored<stint::cuda, int> data;
};

}  // namespace test
