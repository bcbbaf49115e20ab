#pragma once

// The suites of the parallel components are built once for each backend.

#include <algorithm>
#include <functional>
#include <map>
#include <string>
#include <vector>

#include <stint/parallel/detail/array_queue.hpp>

#include "common/backend.hpp"
#include "support.hpp"

#ifdef ON_NCCL
#include "gpu/parallel/kernels.hpp"
#include "gpu/processes.hpp"
#endif

namespace test {

/// One rank of a group that was split off a world, as a mesh's groups are.
struct group_rank {
  group_rank(const stint::bootstrap& given, const device_type& where)
      : setup{given},
        device{where},
        world{given, where},
        group{world.split(0, given.rank)},
        stream{where} {}

  int rank() const { return group.rank(); }
  void meet() const { setup.exchange(""); }

  template <class T>
  device_array<T> upload(const std::vector<T>& values) {
    device_array<T> array{device, values.size()};
    array.write(stream, [&](auto all) { std::ranges::copy(values, all.begin()); });
    stream.synchronize();
    return array;
  }

  template <class T>
  std::vector<T> download(device_array<T>& array) {
    const auto all = array.read(stream);
    return {all.begin(), all.end()};
  }

  void copy(stint::const_view from, stint::view to) {
    compute({stint::detail::array_op::kind::convert, from, to});
  }
  void add(stint::const_view from, stint::view to) {
    compute({stint::detail::array_op::kind::add, from, to});
  }

  void compute(const stint::detail::array_op& op) {
    if (op.to.count() == 0) return;
    if (computes_at_once) return stint::detail::run_on_host(op);
    stint::detail::enqueue(op, device, stream);
  }

  stint::bootstrap setup;
  device_type device;
  backend world;
  backend group;
  stream_type stream;
  bool computes_at_once = false;  ///< On the calling thread, as only the CPU can.
};

/// The values that `computes_at_once` can have on this backend.
inline std::vector<bool> ways_to_compute() {
  return std::same_as<device_type, stint::cpu> ? std::vector{false, true} : std::vector{false};
}

using variables = std::map<std::string, std::string>;

/// On the host backend the ranks are threads, two to a host. On NCCL they are processes, which get
/// the variables.
inline void on_group(int size, [[maybe_unused]] const variables& settings,
                     const std::function<void(group_rank&)>& body) {
  const auto run = [&](const stint::bootstrap& setup, const device_type& where) {
    group_rank self{setup, where};
    body(self);
    self.meet();
  };
#ifdef ON_NCCL
  on_processes(size, [&](rank_process& each) {
    for (const auto& [name, value] : settings) set_variable(name, value);
    run(each.setup, gpu_with_kernels(each.gpu()));
  });
#else
  const scratch_dir dir;
  on_ranks(size, [&](int rank) {
    auto setup = stint::bootstrap_through(dir.store(), rank, size);
    setup.host = std::to_string(rank / 2);
    run(setup, {});
  });
#endif
}

inline void on_group(int size, const std::function<void(group_rank&)>& body) {
  on_group(size, {}, body);
}

}  // namespace test
