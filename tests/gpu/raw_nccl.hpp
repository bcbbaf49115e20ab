#pragma once

#include <span>
#include <thread>

#include <stint/comm/nccl.hpp>

#include "common/mirrored.hpp"

namespace test {

inline ncclResult_t await_ready(ncclComm_t comm) {
  while (stint::detail::state_of(comm) == ncclInProgress) std::this_thread::yield();
  return stint::detail::state_of(comm);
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
  auto config = stint::detail::non_blocking();
  ncclCommInitRankConfig(&own, world.size(), id, world.rank(), &config);
  return own;
}

}  // namespace test
