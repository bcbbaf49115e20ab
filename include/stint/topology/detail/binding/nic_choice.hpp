#pragma once

#include <algorithm>
#include <array>
#include <climits>
#include <optional>
#include <vector>

#include <stint/topology/cluster.hpp>
#include <stint/topology/detail/binding/compute_ports.hpp>
#include <stint/topology/detail/binding/nearness.hpp>

namespace stint::detail {

/// Deals the compute ports to all of a host's GPUs. It looks at neither the CPUs nor the GPUs that
/// a process may use, so every process deals alike.
class nic_choice {
 public:
  explicit nic_choice(const topology::host& host)
      : host_{&host}, ports_{compute_ports(host)}, hands_(host.gpus.size()) {
    if (ports_.empty() || hands_.empty()) return;
    // Dealing a failed port too keeps the other GPUs on their rails.
    const auto gpus = hands_.size();
    if (count_up(ports_) % gpus == 0 || ports_.size() % gpus != 0) drop_down(ports_);
    deal_evenly();
    drop_down(ports_);
    for (auto& hand : hands_) drop_down(hand);
    for (std::size_t gpu = 0; gpu < gpus; ++gpu) {
      if (hands_[gpu].empty()) share_a_port(gpu);
    }
    for (const auto* port : ports_) {
      if (load_of(port) == 0) give_away(port);
    }
  }

  std::vector<topology::nic> for_gpu(std::size_t gpu) const {
    std::vector<topology::nic> nics;
    for (const auto* port : hands_[gpu]) nics.push_back(*port);
    return nics;
  }

  /// The ranks on a node take turns with its ports. If it has none, all of the host's ranks take
  /// turns with the nearest.
  std::vector<topology::nic> for_process(std::size_t rank, std::optional<int> node,
                                         std::size_t turn_on_node) const {
    port_list nearest;
    int least = INT_MAX;
    for (const auto* port : ports_) {
      const int distance = remoteness(*host_, {.numa_node = node}, port->pci);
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
    return remoteness(*host_, host_->gpus[gpu].pci, port->pci);
  }

  int load_of(const topology::nic* port) const {
    std::ptrdiff_t gpus = 0;
    for (const auto& hand : hands_) gpus += std::ranges::count(hand, port);
    return static_cast<int>(gpus);
  }

  /// The nearest pairs first. Equals go in PCI order, which keeps an adapter's ports together.
  void deal_evenly() {
    const auto ports_each = std::max<std::size_t>(ports_.size() / hands_.size(), 1);
    for (int level = INT_MIN; level != INT_MAX;) {
      int next = INT_MAX;
      for (std::size_t gpu = 0; gpu < hands_.size(); ++gpu) {
        for (const auto* port : ports_) {
          const int away = distance(gpu, port);
          if (away > level) next = std::min(next, away);
          if (away == level && hands_[gpu].size() < ports_each && load_of(port) == 0) {
            hands_[gpu].push_back(port);
          }
        }
      }
      level = next;
    }
  }

  /// The least busy on the GPU's own NUMA node, where a bridge or bus in common only breaks a tie.
  void share_a_port(std::size_t gpu) {
    const auto cost_of = [&](const topology::nic* port) {
      const int away = distance(gpu, port);
      return std::array{std::max(away, 0), load_of(port), away};
    };
    hands_[gpu].push_back(std::ranges::min(ports_, {}, cost_of));
  }

  void give_away(const topology::nic* port) {
    const auto cost_of = [&](std::size_t gpu) {
      return std::array{distance(gpu, port), static_cast<int>(hands_[gpu].size())};
    };
    std::size_t best = 0;
    for (std::size_t gpu = 1; gpu < hands_.size(); ++gpu) {
      if (cost_of(gpu) < cost_of(best)) best = gpu;
    }
    hands_[best].push_back(port);
  }

  const topology::host* host_;
  port_list ports_;
  std::vector<port_list> hands_;  ///< For each GPU.
};

}  // namespace stint::detail
