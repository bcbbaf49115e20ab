// How NCCL groups calls, connects lazily and launches.
#include "nccl_launch.hpp"

#include <algorithm>
#include <map>

#include "script.hpp"

namespace doubles {
namespace {

thread_local int group_depth = 0;
thread_local ncclResult_t group_error = ncclSuccess;
thread_local std::vector<kernel> group;

/// The connections that a group is the first to need on one communicator.
struct new_connections {
  bool for_collectives = false;
  std::vector<message> sends{};
  std::vector<message> receives{};

  void add(const kernel& work) {
    auto& comm = *work.comm;
    if (work.is_collective()) {
      for_collectives |= !std::exchange(comm.has_connected_collectives, true) && comm.size > 1;
      return;
    }
    const auto first_with = [&](std::set<int>& known, int peer) {
      return peer != comm.rank && known.insert(peer).second;
    };
    for (const auto& each : work.inputs) {
      if (first_with(comm.connected_to, each.peer)) sends.push_back({each.peer, {}});
    }
    for (const auto& each : work.outputs) {
      if (first_with(comm.connected_from, each.peer)) receives.push_back({each.peer, {}});
    }
  }

  bool empty() const { return !for_collectives && sends.empty() && receives.empty(); }

  /// Waits until the peers have made their own calls. False if they never will.
  bool make(ncclComm& comm, const pending_launch* launch = nullptr) const {
    const auto stopped = [&] {
      return comm.is_stopped() || (launch != nullptr && launch->is_aborted());
    };
    note("connect");
    auto result = comm.bootstrap->transfer("a connection", sends, receives, stopped);
    std::vector<std::byte> none;
    if (for_collectives && result == outcome::done) {
      result = comm.bootstrap->gather("the first collective", {}, none, stopped);
    }
    if (result == outcome::peer_lost && setting("PEER_LOSS") == "error") {
      comm.call_state = ncclRemoteError;
    }
    if (result == outcome::done) spend(for_collectives ? "CONNECT_MS" : "FIRST_SEND_MS", stopped);
    return result == outcome::done;
  }
};

ncclResult_t check(const kernel& work) {
  auto* comm = work.comm;
  const auto* call = work.label.c_str();
  const visit inside{comm, call};
  require(!comm->finalized, call, "the communicator has been finalized");
  require(work.stream == nullptr || stream_at(work.stream, call).device == comm->device, call,
          "the stream is of another GPU");
  require(group.empty() || group[0].comm->blocking == comm->blocking, call,
          "a group has both blocking and non-blocking communicators");
  for (const auto& each : work.inputs) each.contents();
  for (const auto& each : work.outputs) each.contents();
  return sticky_error() != cudaSuccess ? ncclUnhandledCudaError : comm->state();
}

/// A communicator's sends and receives in a group make one kernel, so that they can wait together.
void add_to_group(kernel work) {
  const auto fused = std::ranges::find_if(group, [&](const kernel& each) {
    return !work.is_collective() && !each.is_collective() && each.comm == work.comm;
  });
  if (fused == group.end()) return group.push_back(std::move(work));
  require(fused->stream == work.stream, "ncclGroupEnd", "the doubles fuse only within a stream");
  fused->inputs.insert(fused->inputs.end(), work.inputs.begin(), work.inputs.end());
  fused->outputs.insert(fused->outputs.end(), work.outputs.begin(), work.outputs.end());
}

ncclResult_t launch(const std::vector<kernel>& kernels) {
  std::map<ncclComm_t, new_connections> needed;
  for (const auto& each : kernels) needed[each.comm].add(each);
  if (kernels[0].comm->blocking) {
    for (const auto& [comm, connections] : needed) {
      if (!connections.empty() && !connections.make(*comm)) return ncclRemoteError;
    }
    for (const auto& each : kernels) each.put_on_stream();
    return ncclSuccess;
  }
  const auto connecting =
      std::ranges::count_if(needed, [](const auto& each) { return !each.second.empty(); });
  const auto pending = std::make_shared<pending_launch>(kernels, static_cast<int>(connecting));
  for (const auto& each : needed) {
    const visit inside{each.first, "ncclGroupEnd"};
    each.first->call_state = ncclInProgress;
    each.first->launch = pending;
    if (each.second.empty()) continue;
    start_job(*each.first, [each, pending] {
      pending->run([&] { return each.second.make(*each.first, pending.get()); });
    });
  }
  return ncclInProgress;
}

}  // namespace

ncclResult_t submit(kernel work) {
  ncclGroupStart();
  const auto status = check(work);
  status == ncclSuccess ? add_to_group(std::move(work)) : void(group_error = status);
  const auto launched = ncclGroupEnd();
  return status == ncclSuccess ? launched : status;
}

pending_launch::pending_launch(std::vector<kernel> kernels, int connecting)
    : kernels_{std::move(kernels)},
      connecting_{connecting},
      running_{connecting},
      polls_to_go_{number("LAUNCH_POLLS", 2)} {
  for (const auto& each : kernels_) stream_at(each.stream, "NCCL").reserved_by_nccl = true;
}

bool pending_launch::poll() {
  const std::scoped_lock lock{mutex_};
  if (connecting_ == 0 && --polls_to_go_ == 0) end(true);
  return kernels_.empty();
}

void pending_launch::run(const std::function<bool()>& connect) {
  connect() ? void(--connecting_) : spend("GROUP_EXIT_MS");
  --running_;
}

void pending_launch::abort(const ncclComm& comm) {
  if (is_aborted_.exchange(true)) {
    require(running_ == 0 || comm.state() != ncclInProgress, "ncclCommAbort",
            "the thread of the communicator's group is still running");
    return;
  }
  while (running_ > 0) std::this_thread::sleep_for(std::chrono::milliseconds{1});
  const std::scoped_lock lock{mutex_};
  end(false);
}

void pending_launch::end(bool goes_ahead) {
  for (const auto& each : kernels_) stream_at(each.stream, "NCCL").reserved_by_nccl = false;
  for (const auto& each : kernels_) {
    if (goes_ahead) each.put_on_stream();
  }
  for (const auto& each : std::exchange(kernels_, {})) each.comm->call_state = ncclSuccess;
}

}  // namespace doubles

ncclResult_t ncclGroupStart() {
  ++doubles::group_depth;
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
  using namespace doubles;
  require(group_depth > 0, __func__, "no group was started");
  if (--group_depth > 0) return ncclSuccess;
  const auto kernels = std::exchange(group, {});
  const auto status = std::exchange(group_error, ncclSuccess);
  return status != ncclSuccess || kernels.empty() ? status : launch(kernels);
}
