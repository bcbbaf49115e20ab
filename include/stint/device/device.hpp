#pragma once

#include <concepts>
#include <cstddef>
#include <memory>
#include <span>

#include <stint/core/registration.hpp>

namespace stint {

/// A copyable handle to where tensors live and work is queued. Any thread may use it.
///
/// A stream runs its work in order, later. An event marks a point in a stream; one that was never
/// recorded has already passed. `copy` goes between any two of host and device memory.
/// `allocate_host` gives page-aligned memory that is resident and that the device copies to fast.
/// `pin` makes pages such memory without changing them, for as long as its registration lasts; no
/// copy may run from one pinned range into another. A device may also have `trace(name)`, which
/// opens a profiler range and gives its `registration`, and `holds(address)`, which is false for a
/// tensor that has been offloaded to the host. With a type `stamp`, as `cpu` has, a job can tell
/// a rank's own work from its waiting. With `host_node()`, which gives an optional NUMA node, pages
/// come from that node before they are pinned.
template <class D>
concept device =
    std::copyable<D> && std::constructible_from<typename D::stream, const D&> &&
    std::constructible_from<typename D::event, const D&> &&
    requires(const D& d, typename D::stream& stream, typename D::event& event, void* to,
             const void* from, std::size_t bytes, int local_rank, std::span<std::byte> pages) {
      { D::for_local_rank(local_rank) } -> std::same_as<D>;
      { d.allocate(bytes) } -> std::same_as<std::shared_ptr<std::byte>>;
      { d.allocate_host(bytes) } -> std::same_as<std::shared_ptr<std::byte>>;
      { d.pin(pages) } -> std::same_as<registration>;
      d.copy(to, from, bytes, stream);
      event.record(stream);
      event.synchronize();
      stream.wait(event);
      stream.synchronize();
    };

}  // namespace stint
