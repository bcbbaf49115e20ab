#pragma once

#include <algorithm>
#include <array>
#include <climits>
#include <optional>
#include <utility>
#include <vector>

#include <stint/topology/cluster.hpp>
#include <stint/topology/detail/binding/compute_ports.hpp>
#include <stint/topology/detail/binding/distances.hpp>

namespace stint::detail {

/// Assigns the compute ports to all of a host's GPUs. It looks at neither the CPUs nor the GPUs
/// that a process may use, so every process of the host finds the same assignment.
class nic_choice {
 public:
  explicit nic_choice(const topology::host& host)
      : host_{&host}, ports_{compute_ports(host)}, assigned_(host.gpus.size()) {
    if (ports_.empty() || assigned_.empty()) return;
    // Assigning a failed port too keeps the other GPUs on their rails.
    const auto gpus = assigned_.size();
    if (count_up(ports_) % gpus == 0 || ports_.size() % gpus != 0) drop_down(ports_);
    assign_evenly();
    drop_down(ports_);
    for (auto& ports : assigned_) drop_down(ports);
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
    for (const auto* port : ports_) {
      const int distance = device_distance(*host_, {.numa_node = node}, port->pci);
      if (is_down(*port) || distance > least) continue;
      if (distance < least) nearest.clear();
      least = distance;
      nearest.push_back(port);
    }
    if (nearest.empty()) return {};
    return {*nearest[(least == 0 ? turn_on_node : rank) % nearest.size()]};
  }

 private:
  static void drop_down(port_list& ports) {
    std::erase_if(ports, [](const topology::nic* port) { return is_down(*port); });
  }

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
