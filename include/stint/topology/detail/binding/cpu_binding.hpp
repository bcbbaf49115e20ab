#pragma once

#include <sched.h>

#include <algorithm>
#include <array>
#include <climits>
#include <optional>
#include <span>
#include <vector>

#include <stint/core/detail/system.hpp>
#include <stint/core/detail/text.hpp>
#include <stint/topology/cluster.hpp>
#include <stint/topology/detail/binding/distances.hpp>

// Chooses a rank's CPUs and memory, and restricts its threads to those CPUs.
namespace stint::detail {

/// The CPUs and memory of one rank. Empty if the process stays as it is.
struct numa_share {
  std::vector<int> cpus{};
  std::optional<int> memory_node{};
  std::size_t turn = 0;  ///< Its place among the ranks with the same share.
};

/// Chooses a rank's CPUs and memory. Ranks get whole NUMA nodes and share their cores. That needs
/// no agreement between processes, and a process that is bound already chooses the same again.
class cpu_choice {
 public:
  explicit cpu_choice(const topology::host& host) : host_{&host} {
    for (const auto& node : host.numa_nodes) {
      if (!node.cpus.empty()) usable_.push_back(&node);
      allowed_ += node.cpus.size();
    }
  }

  /// The usable node that is nearest to a GPU's.
  numa_share near(std::optional<int> home) const {
    if (!home || host_->numa_nodes.size() < 2 || usable_.empty()) return {};
    const auto distance = [&](const topology::numa_node* node) {
      if (node->id == *home) return 0;
      return distance_between_nodes(*host_, *home, node->id).value_or(INT_MAX);
    };
    const auto* nearest = std::ranges::min(usable_, {}, distance);
    // A cpuset that barely overlaps the node would leave the rank too few CPUs.
    const bool is_too_small = 2 * usable_.size() * nearest->cpus.size() < allowed_;
    return is_too_small || distance(nearest) == INT_MAX ? numa_share{} : share_of({&nearest, 1});
  }

  /// For a rank without a GPU. `size` is 0 if it is unknown.
  numa_share spread(std::size_t rank, std::size_t size) const {
    const auto nodes = usable_.size();
    if (nodes < 2 || size == 1 || may_be_private(size)) return {};
    const auto first = size == 0 ? rank % nodes : rank * nodes / size;
    const auto end = size == 0 ? first : (rank + 1) * nodes / size;
    auto share = share_of({&usable_[first], std::max<std::size_t>(end - first, 1)});
    const auto first_rank_there = (first * size + nodes - 1) / nodes;
    share.turn = size == 0 ? rank / nodes : rank - first_rank_there;
    return share;
  }

 private:
  /// Whether the launcher may have given each rank a cpuset of its own, of which binding would
  /// leave a part idle.
  bool may_be_private(std::size_t size) const {
    const auto all = static_cast<std::size_t>(host_->hardware_threads.value_or(0));
    return allowed_ * std::max<std::size_t>(size, 2) <= all;
  }

  static numa_share share_of(std::span<const topology::numa_node* const> nodes) {
    numa_share share;
    for (const auto* each : nodes) std::ranges::copy(each->cpus, std::back_inserter(share.cpus));
    std::ranges::sort(share.cpus);
    if (nodes.size() == 1 && nodes[0]->memory_bytes != 0U) share.memory_node = nodes[0]->id;
    return share;
  }

  const topology::host* host_;
  std::vector<const topology::numa_node*> usable_;
  std::size_t allowed_ = 0;
};

/// Restricts a thread to those of `cpus` that it may use already, if there are any. Returns whether
/// its affinity changed.
inline bool narrow_thread_to(pid_t thread, const std::vector<int>& cpus) {
  using cpu_mask = std::array<cpu_set_t, 8>;  // For the 8192 CPUs that Linux can have.
  constexpr auto size = sizeof(cpu_mask);
  cpu_mask given{};
  cpu_mask kept{};
  if (::sched_getaffinity(thread, size, given.data()) != 0) return false;
  for (const int each : cpus) {
    const auto cpu = static_cast<std::size_t>(each);
    if (CPU_ISSET_S(cpu, size, given.data())) CPU_SET_S(cpu, size, kept.data());
  }
  const int count = CPU_COUNT_S(size, kept.data());
  return count > 0 && count < CPU_COUNT_S(size, given.data()) &&
         ::sched_setaffinity(thread, size, kept.data()) == 0;
}

inline void narrow_process_to(const std::vector<int>& cpus) {
  if (cpus.empty()) return;
  narrow_thread_to(0, cpus);
  // A thread that is not yet restricted can start another, which this pass would miss.
  bool has_changed = true;
  for (int walk = 0; has_changed && walk < 8; ++walk) {
    has_changed = false;
    for (const auto& thread : names_in("/proc/self/task")) {
      has_changed |= narrow_thread_to(leading_integer<pid_t>(thread), cpus);
    }
  }
}

}  // namespace stint::detail
