#pragma once

#include <algorithm>
#include <array>
#include <climits>
#include <optional>
#include <utility>
#include <vector>

#include <stint/topology/cluster.hpp>
#include <stint/topology/detail/binding/distances.hpp>

// Finds the ports of a host's compute fabric, and shares them out among its GPUs or processes.
namespace stint::detail {

using port_list = std::vector<const topology::nic*>;

inline bool is_down(const topology::nic& port) { return !port.is_active.value_or(true); }

inline port_list those_up(port_list ports) {
  std::erase_if(ports, [](const topology::nic* port) { return is_down(*port); });
  return ports;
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
    for (const auto* port : those_up(ports)) bandwidth += port->gbit_per_s.value_or(1);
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
  if (beside_gpus.size() >= gpus && !those_up(beside_gpus).empty()) ports = beside_gpus;

  double fastest = 0;
  for (const auto* port : those_up(ports))
    fastest = std::max(fastest, port->gbit_per_s.value_or(0));
  const auto is_below = [](double rate) {
    return [rate](auto* port) { return !is_down(*port) && port->gbit_per_s.value_or(rate) < rate; };
  };
  // A GPU is as well off with a link at half rate as with half of its neighbour's.
  std::erase_if(ports, is_below(fastest / 2));
  auto at_full_rate = ports;
  std::erase_if(at_full_rate, is_below(fastest));
  return at_full_rate.size() >= gpus ? at_full_rate : ports;
}

/// Assigns the compute ports to all of a host's GPUs. It looks at neither the CPUs nor the GPUs
/// that a process may use, so every process of the host finds the same assignment.
class nic_choice {
 public:
  explicit nic_choice(const topology::host& host)
      : host_{&host}, ports_{compute_ports(host)}, assigned_(host.gpus.size()) {
    if (ports_.empty() || assigned_.empty()) return;
    // Assigning a failed port too keeps the other GPUs on their rails.
    const auto gpus = assigned_.size();
    const auto up = those_up(ports_);
    if (up.size() % gpus == 0 || ports_.size() % gpus != 0) ports_ = up;
    assign_evenly();
    ports_ = up;
    for (auto& ports : assigned_) ports = those_up(ports);
    for (std::size_t gpu = 0; gpu < gpus; ++gpu) {
      if (assigned_[gpu].empty()) share_a_port(gpu);
    }
    for (const auto* port : ports_) {
      if (load_of(port) == 0) assign_to_nearest_gpu(port);
    }
  }

  std::vector<topology::nic> for_gpu(std::size_t gpu) const {
    std::vector<topology::nic> nics;
    for (const auto* port : assigned_[gpu]) nics.push_back(*port);
    return nics;
  }

  /// The ranks on a node take turns with its ports. If it has none, all of the host's ranks take
  /// turns with the nearest.
  std::vector<topology::nic> for_process(std::size_t rank, std::optional<int> node,
                                         std::size_t turn_on_node) const {
    port_list nearest;
    int least = INT_MAX;
    for (const auto* port : those_up(ports_)) {
      const int distance = device_distance(*host_, {.numa_node = node}, port->pci);
      if (distance < least) nearest.clear();
      least = std::min(least, distance);
      if (distance == least) nearest.push_back(port);
    }
    if (nearest.empty()) return {};
    return {*nearest[(least == 0 ? turn_on_node : rank) % nearest.size()]};
  }

 private:
  int distance(std::size_t gpu, const topology::nic* port) const {
    return device_distance(*host_, host_->gpus[gpu].pci, port->pci);
  }

  int load_of(const topology::nic* port) const {
    std::ptrdiff_t gpus = 0;
    for (const auto& ports : assigned_) gpus += std::ranges::count(ports, port);
    return static_cast<int>(gpus);
  }

  /// Takes the nearest pairs first, and ties in PCI order, which keeps an adapter's ports together.
  void assign_evenly() {
    const auto ports_each = std::max<std::size_t>(ports_.size() / assigned_.size(), 1);
    for (int level = INT_MIN; level != INT_MAX;) {
      int next = INT_MAX;
      for (std::size_t gpu = 0; gpu < assigned_.size(); ++gpu) {
        for (const auto* port : ports_) {
          const int away = distance(gpu, port);
          if (away > level) next = std::min(next, away);
          if (away == level && assigned_[gpu].size() < ports_each && load_of(port) == 0) {
            assigned_[gpu].push_back(port);
          }
        }
      }
      level = next;
    }
  }

  /// Takes the least busy port on the GPU's NUMA node. A common bridge or bus only breaks a tie.
  void share_a_port(std::size_t gpu) {
    const auto cost_of = [&](const topology::nic* port) {
      const int away = distance(gpu, port);
      return std::array{std::max(away, 0), load_of(port), away};
    };
    assigned_[gpu].push_back(std::ranges::min(ports_, {}, cost_of));
  }

  void assign_to_nearest_gpu(const topology::nic* port) {
    const auto cost_of = [&](const port_list& ports) {
      const auto gpu = static_cast<std::size_t>(&ports - assigned_.data());
      return std::pair{distance(gpu, port), ports.size()};
    };
    std::ranges::min_element(assigned_, {}, cost_of)->push_back(port);
  }

  const topology::host* host_;
  port_list ports_;
  std::vector<port_list> assigned_;  ///< The ports of each GPU.
};

}  // namespace stint::detail
