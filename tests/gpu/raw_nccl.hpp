#pragma once

#include <span>
#include <thread>

#include <stint/comm/nccl.hpp>

#include "common/mirrored.hpp"

namespace test {

inline ncclResult_t await_ready(ncclComm_t comm) {
  auto state = ncclInProgress;
  while (state == ncclInProgress && ncclCommGetAsyncError(comm, &state) == ncclSuccess) {
    std::this_thread::yield();
  }
  return state;
}

/// Begins a non-blocking communicator of the framework's own, among the ranks of `world`.
inline ncclComm_t begin_own_communicator(stint::nccl& world) {
  stint::cuda::stream stream{world.device()};
  mirrored<stint::cuda, char> shared{world.device(), sizeof(ncclUniqueId)};
  ncclUniqueId id{};
  if (world.rank() == 0) ncclGetUniqueId(&id);
  shared.write(stream, [&](auto bytes) { std::ranges::copy(id.internal, bytes.begin()); });
  world.broadcast(shared.view(), 0, stream);
  world.wait();
  std::ranges::copy(shared.read(stream), std::begin(id.internal));
  ncclComm_t own = nullptr;
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.blocking = 0;
  ncclCommInitRankConfig(&own, world.size(), id, world.rank(), &config);
  return own;
}

}  // namespace test
