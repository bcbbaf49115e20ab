#pragma once

#include <algorithm>
#include <vector>

#include <stint/topology/cluster.hpp>
#include <stint/topology/detail/binding/distances.hpp>

namespace stint::detail {

using port_list = std::vector<const topology::nic*>;

inline bool is_down(const topology::nic& port) { return !port.is_active.value_or(true); }

inline std::size_t count_up(const port_list& ports) {
  return static_cast<std::size_t>(
      std::ranges::count_if(ports, [](auto* port) { return !is_down(*port); }));
}

/// The ports of one link layer. If the state of some RDMA port is known, those without a state are
/// withheld from this process, and are left out.
inline port_list ports_of_layer(const topology::host& host, topology::link_layer layer) {
  bool is_rdma_known = false;
  for (const auto& port : host.nics) {
    is_rdma_known |= port.layer != topology::link_layer::ethernet && port.is_active.has_value();
  }
  const bool needs_state = is_rdma_known && layer != topology::link_layer::ethernet;
  port_list ports;
  for (const auto& port : host.nics) {
    if (port.layer == layer && (port.is_active.has_value() || !needs_state)) ports.push_back(&port);
  }
  return ports;
}

/// The ports of the kind of RDMA with the most bandwidth or, without RDMA, of whatever else is up.
inline port_list ports_of_best_layer(const topology::host& host) {
  using enum topology::link_layer;
  port_list best;
  double most = 0;
  for (const auto layer : {efa, infiniband, roce, unknown, ethernet}) {
    if (most > 0 && (layer == unknown || layer == ethernet)) break;
    const auto ports = ports_of_layer(host, layer);
    double bandwidth = 0;
    for (const auto* port : ports) bandwidth += is_down(*port) ? 0 : port->gbit_per_s.value_or(1);
    if (bandwidth <= most) continue;
    most = bandwidth;
    best = ports;
  }
  return best;
}

/// The ports of the compute fabric, as against those for storage and the front end. Ports that are
/// down are among them, since each holds the place of a rail.
inline port_list compute_ports(const topology::host& host) {
  auto ports = ports_of_best_layer(host);
  const auto gpus = host.gpus.size();

  auto beside_gpus = ports;
  std::erase_if(beside_gpus, [&](const auto* port) {
    return std::ranges::none_of(host.gpus,
                                [&](auto& gpu) { return shared_bridges(gpu.pci, port->pci) > 0; });
  });
  if (beside_gpus.size() >= gpus && count_up(beside_gpus) > 0) ports = beside_gpus;

  double fastest = 0;
  for (const auto* port : ports) {
    if (!is_down(*port)) fastest = std::max(fastest, port->gbit_per_s.value_or(0));
  }
  const auto is_below = [](double rate) {
    return [rate](auto* port) { return !is_down(*port) && port->gbit_per_s.value_or(rate) < rate; };
  };
  // A GPU is as well off with a link at half rate as with half of its neighbour's.
  std::erase_if(ports, is_below(fastest / 2));
  auto at_full_rate = ports;
  std::erase_if(at_full_rate, is_below(fastest));
  return at_full_rate.size() >= gpus ? at_full_rate : ports;
}

}  // namespace stint::detail
