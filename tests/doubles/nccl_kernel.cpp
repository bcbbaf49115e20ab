// How NCCL's kernels run, and the faults that they can suffer.
#include "nccl_kernel.hpp"

#include <algorithm>
#include <array>
#include <mutex>

#include "nccl_parameters.hpp"
#include "script.hpp"

namespace doubles {
namespace {

/// With 32 channels, so many collectives fill the proxy thread's pool of 2,048 operations.
constexpr int proxy_pool_collectives = 64;

void spin_until(const std::function<bool()>& done) {
  while (!done()) std::this_thread::sleep_for(std::chrono::milliseconds{1});
}

std::vector<message> messages(const std::vector<device_bytes>& parts) {
  std::vector<message> all;
  all.reserve(parts.size());
  for (const auto& each : parts) all.push_back({each.peer, each.contents()});
  return all;
}

/// On a window, copy engines never look at the abort flag, nor do symmetric kernels before 2.29.7.
bool ignores_aborts(const kernel& work) {
  if (!work.is_collective() || !work.comm->windows.contains(work.outputs[0].start)) return false;
  const auto threshold = static_cast<std::size_t>(parameter("SYM_CE_THRESHOLD", 8 << 20));
  const bool uses_copy_engines = parameter("CTA_POLICY", 0) == 2 || work.inputs[0].size > threshold;
  return nccl_version() < NCCL_VERSION(2, 29, 7) ||
         (work.label.starts_with("ncclAllGather") && uses_copy_engines);
}

outcome communicate(const kernel& work, const links::stop_check& stopped) {
  auto& peers = *work.comm->links;
  if (!work.is_collective()) {
    return peers.transfer(work.label, messages(work.inputs), messages(work.outputs), stopped);
  }
  std::vector<std::byte> all;
  const auto result = peers.gather(work.label, work.inputs[0].contents(), all, stopped);
  if (result == outcome::done) work.combine(all, work.outputs[0].contents());
  return result;
}

void run(const kernel& work, const std::function<void()>& on_start) {
  // On a GPU that other work has filled, a kernel starts only when the one before has ended.
  static std::mutex room;
  std::unique_lock resident{room, std::defer_lock};
  if (number("FULL_GPU", 0) != 0) resident.lock();
  on_start();

  auto* comm = work.comm;
  const auto stopped = [&, is_deaf = ignores_aborts(work)] {
    return is_deaf ? sticky_error() != cudaSuccess : comm->is_stopped();
  };
  const auto fault = next_fault();
  if (fault == "sticky") sticky_error() = cudaErrorIllegalAddress;
  if (fault == "hung_abort") hang_aborts();
  if (fault == "hung_abort" || fault == "remote_error") comm->network_error = ncclRemoteError;
  const auto result = fault.empty() ? communicate(work, stopped) : outcome::stopped;
  if (result == outcome::done) return;

  // Over NVLink a lost peer is silence, over a network an error. Either way the kernel spins. But
  // a peer's aborted kernel can also run to its end, and then so does this one.
  const auto loss = result == outcome::peer_lost ? setting("PEER_LOSS", "silence") : "";
  if (loss == "error") comm->network_error = ncclRemoteError;
  loss == "garbage" ? note("garbage") : spin_until(stopped);
  for (const auto& each : work.outputs) std::ranges::fill(each.contents(), std::byte{0x3c});
}

/// After an abort nothing empties the proxy's pool, and a replay that finds it full waits for ever.
void replay(const kernel& work) {
  if (work.comm->stopping && ++work.comm->replays_after_abort > proxy_pool_collectives) {
    spin_until([] { return false; });
  }
  run(work, [] {});
}

/// With `NCCL_LAUNCH_ORDER_IMPLICIT`, a kernel starts after that of the call before it, on any
/// communicator. Gives the ticket to wait for.
ticket follow_last_launch(ticket own_start) {
  static std::mutex mutex;
  static auto& last_start = *new ticket;
  const std::scoped_lock lock{mutex};
  const auto before = std::exchange(last_start, std::move(own_start));
  return parameter("LAUNCH_ORDER_IMPLICIT", 0) != 0 ? before : ticket{};
}

}  // namespace

void kernel::put_on_stream() const {
  if (stream_at(stream, "NCCL").priority < 0) note(label + " with priority");
  if (is_capturing(stream)) {
    enqueue(stream, "NCCL", [*this, reference = comm->graph_reference] { replay(*this); });
    return;
  }
  const auto start = std::make_shared<std::promise<void>>();
  const std::array predecessors{comm->last_kernel, follow_last_launch(start->get_future())};
  comm->last_kernel = enqueue(stream, "NCCL", [*this, start, predecessors] {
    for (const auto& each : predecessors) {
      if (each.valid()) each.wait();
    }
    run(*this, [&] { start->set_value(); });
  });
}

}  // namespace doubles
