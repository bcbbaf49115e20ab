#pragma once

#include <concepts>
#include <cstdint>
#include <functional>
#include <optional>
#include <stop_token>
#include <string>
#include <vector>

#include <stint/core/exchange.hpp>
#include <stint/core/fingerprint.hpp>
#include <stint/core/mesh.hpp>
#include <stint/core/time.hpp>
#include <stint/core/view.hpp>
#include <stint/device/device.hpp>

// The contract of a communicator, which `host`, `nccl`, `mpi` and a user's own backend all model.
namespace stint {

/// An `average` needs a floating-point dtype.
enum class reduction : std::uint8_t { sum, min, max, average };

/// How one communicator uses the GPU and the network. What is unset is left to the backend, and
/// only NCCL has a use for any of it.
struct group_settings {
  /// The thread blocks of its kernels. Fewer leave more of the GPU to the compute beside them.
  std::optional<int> min_ctas{};
  std::optional<int> max_ctas{};
  bool high_priority = false;          ///< Its kernels are scheduled ahead of those that wait.
  std::optional<int> traffic_class{};  ///< InfiniBand's service level, or RoCE's traffic class.

  bool operator==(const group_settings&) const = default;
};

/// A call of `split(color, place.index)` that is known before the communicator is made.
struct planned_split {
  std::string name{};
  int color = 0;
  position place{};   ///< This rank's, in the result.
  bool sends = true;  ///< Whether it is likely to be used for sends and receives.
  group_settings settings{};
};

/// What a communicator needs in order to find its peers. A job fills it in for each generation;
/// without a job, `bootstrap_through` does.
struct bootstrap {
  int rank = 0;
  int size = 1;
  /// Used only while the communicator is constructed.
  text_exchange exchange{};
  /// Ranks that give different names never share memory. Empty means this machine's name.
  std::string host{};
  /// Ranks that give the same name share a fast network, such as a rack's. Empty means unknown.
  std::string domain{};
  /// Where ranks on other hosts reach this one, in the form of `options::address`.
  std::string address = "127.0.0.1";
  /// How long a call may wait for its peers.
  seconds timeout{600};
  /// How long an abort may take before the process counts as lost.
  seconds abort_timeout{60};
  /// A stop request aborts the communicator and all that were split from it.
  std::stop_token stop{};
  /// For a backend that finds failures in the background, and calls these on a thread of its own:
  /// `on_failure` just before it aborts, and `on_fatal` if the process cannot recover.
  std::function<void(const std::string& cause)> on_failure{};
  std::function<void(const std::string& cause)> on_fatal{};
  /// Called for each connection that is refused because it is not from a peer.
  std::function<void(const std::string& ip, const std::string& why)> on_stranger{};
  /// NCCL starts a larger communicator from several roots.
  int ranks_per_root = 128;
  /// The number of this membership, or 0. With a number, a `resizable` backend keeps what the next
  /// generation's communicator can be derived from.
  std::int64_t generation = 0;
  /// NCCL cannot abort a grow, so a rank that dies during one can cost the others their processes.
  bool may_grow = false;
  /// A `resizable` backend may keep those of the `splits` that its predecessor has with the same
  /// ranks, unless a fault has caught them in a call.
  bool keeps_groups = false;
  /// The first splits that will be asked for, in their order. A backend may make them all at once.
  std::vector<planned_split> splits{};
  /// Exports the NCCL variables that `docs/gpu.md` lists and the user has not set. No other thread
  /// may use the environment meanwhile.
  bool tune_nccl = true;
  group_settings settings{};
  /// Some link between hosts is bad, and the ranks are in an order whose ring avoids it. So a
  /// backend should prefer that ring to any tree.
  bool keeps_to_ring = false;
};

namespace detail {

/// What a job must know of the library behind a backend.
struct backend_facts {
  fingerprint shared_by_ranks{};
  /// Why processes must restart at a fault, if the library cannot be relied on to abort.
  std::string abort_hazard{};
};

/// Configures the process for a backend, before the job starts any thread. A backend that rests on
/// a library specialises this function.
template <class Communicator>
backend_facts prepare_process(bool /*tune_nccl*/, bool /*restarts*/) {
  return {};
}

}  // namespace detail

/// Collectives among a fixed set of ranks.
///
/// A call queues its work on a stream and returns; its buffers are in use until the stream gets
/// past it. Only the first send or receive between two ranks may also block its caller, until the
/// peer has called. A call that cannot start may hold up later ones on other streams and
/// communicators. All ranks make the same calls in the same order, one thread at a time. Bad
/// arguments throw `config_error` at once. Any other failure is recorded, turns later calls into
/// no-ops and leaves every output since the last `wait` undefined. `wait` blocks until no call is
/// pending, then throws that failure: `regroup` for a lost peer, a timeout or an abort, and
/// `fatal_error` for what the process cannot cure.
///
/// Construction and `split` are collective and block. Any thread may call `abort`, which may take
/// related communicators with it. The destructor aborts and waits for no peer.
template <class C>
concept communicator =
    device<typename C::device_type> && std::movable<C> &&
    std::constructible_from<C, const bootstrap&, const typename C::device_type&> &&
    requires(C& c, view out, const_view in, reduction op, int peer,
             typename C::device_type::stream& stream) {
      { c.rank() } -> std::same_as<int>;
      { c.size() } -> std::same_as<int>;
      { c.device() } -> std::convertible_to<typename C::device_type>;
      c.all_reduce(out, stream, op);
      c.reduce_scatter(in, out, stream, op);
      c.all_gather(in, out, stream);
      c.broadcast(out, peer, stream);
      c.all_to_all(in, out, stream);
      c.send(in, peer, stream);
      c.receive(out, peer, stream);
      c.send_receive(in, peer, out, peer, stream);
      c.barrier(stream);
      { c.split(peer, peer) } -> std::same_as<C>;
      c.wait();
      { c.abort() } noexcept;
    };

/// A communicator that can be derived from an aborted predecessor, on those ranks that have one.
/// `origin` says how the communicator was made.
template <class C>
concept resizable = communicator<C> &&
                    std::constructible_from<C, const bootstrap&, const typename C::device_type&,
                                            std::optional<C>> &&
                    requires(const C& c) {
                      { c.origin() } -> std::convertible_to<std::string>;
                    };

template <communicator C>
using stream_of = typename C::device_type::stream;

}  // namespace stint
